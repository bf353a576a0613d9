defaults:
  - override /sampling@_global_.sampling: bench

name: bench
prompt_tokens: 512
sequences: 1
repeats: 3
warmup_seconds: 1.0
