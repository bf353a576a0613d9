# Is compact JSON cut off less often?  doppler sweep experiment=structured
defaults: [base, task: structured, sampling: creative]

task:
  prompts:
    - Describe the city of Paris in JSON.
    - Describe the city of Tokyo in JSON.
  samples: 4
  schema: data/city.schema.json
sweep:
  grid:
    task.max_whitespace: [0, 8]
    sampling.max_tokens: [32, 64]
