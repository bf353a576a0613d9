# Can an adapter learn to write orders as codes?  doppler run experiment=train_orders output.dir=orders
defaults: [base, task: train]

task:
  data: data/orders.jsonl  # made from four sentence patterns
  max_seq_len: 256
  lora: {rank: 8, alpha: 16.0}
  optimizer: {learning_rate: 2.0e-3, warmup_steps: 3}
  validate_every: 12
  checkpoint_every: 12
