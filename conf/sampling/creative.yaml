defaults: [greedy]

temperature: 0.8
top_p: 0.95
