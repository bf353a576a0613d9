defaults:
  - override /sampling@_global_.sampling: null
  - override /speculative@_global_.speculative: null
  - override /kv_cache@_global_.kv_cache: null
  - override /scheduler@_global_.scheduler: null
  - override /diagnostics@_global_.diagnostics: null
  - override /adapters@_global_.adapters: null

name: train
data: ???
validation: 0.1
chat: true
chat_date: auto
chat_variables: {}
max_seq_len: 1024
truncate: false
lora:
  source: null
  rank: 16
  alpha: 32.0
  target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
optimizer:
  learning_rate: 2.0e-4
  warmup_steps: 5
  decay: cosine
  beta1: 0.9
  beta2: 0.999
  eps: 1.0e-8
  weight_decay: 0.0
  max_gradient_norm: 1.0
epochs: 1
max_steps: null
shuffle: true
batch_size: 4
gradient_accumulation: 1
loss_chunk: 256
validate_every: 50
checkpoint_every: 50
