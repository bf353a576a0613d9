defaults:
  - override /sampling@_global_.sampling: null
  - override /speculative@_global_.speculative: null

name: score
prompts:
  - The capital of France is Paris, which lies on the river Seine.
data:
  source: null
  subset: null
  split: null
  revision: auto
  where: null
  shuffle: false
  limit: null
  id: row.get('id')
context: null
text: null
words: null
bytes: null
window: auto
stride: auto
reference: null
shard: null
