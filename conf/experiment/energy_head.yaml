# Rank candidate answers by their features.  doppler run experiment=energy_head
defaults: [base, task: energy_head]

task:
  problem:
    manifest: data/answer_head.json
    data: data/answer_features.jsonl
