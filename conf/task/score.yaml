defaults:
  - override /sampling@_global_.sampling: null
  - override /speculative@_global_.speculative: null

name: score
prompts:
  - The capital of France is Paris, which lies on the river Seine.
window: 1024
stride: 512
reference: null
shard: null
