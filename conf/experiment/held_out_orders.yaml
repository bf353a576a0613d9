# How many unseen orders come out right, with or without an adapter?  doppler run experiment=held_out_orders
defaults: [base]

task:
  prompts: data/orders_held_out.jsonl
  match: exact
sampling:
  max_tokens: 16
