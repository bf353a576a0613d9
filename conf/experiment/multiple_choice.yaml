# Which continuation does the model find likeliest?  doppler run experiment=multiple_choice
defaults: [base, task: score]

task:
  prompts: data/facts.jsonl
  window: 256
  stride: 128
