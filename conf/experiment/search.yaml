# Which sampler answers best? Needs the optuna extra.  doppler sweep experiment=search
defaults: [base, sweeper: optuna]

task:
  prompts: data/capitals.jsonl
  match: contains
sampling:
  max_tokens: 16
sweep:
  grid:
    sampling.temperature: interval(0.5, 2.0)
    sampling.top_k: [5, 50, null]
sweeper:
  metric: accuracy
  direction: maximize
  trials: 8
