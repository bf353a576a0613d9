# How does temperature affect factual answers?  doppler sweep experiment=temperature
defaults: [base]

task:
  prompts: data/capitals.jsonl
  match: contains
sampling:
  max_tokens: 24
sweep:
  grid:
    sampling.temperature: [0.5, 1.5]
    seed: range(3)
