defaults: [none]

trace: {max_steps: 64}
