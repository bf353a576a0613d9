defaults:
  - override /speculative@_global_.speculative: null

name: network
mode: generate
prompts:
  - What is the capital of France, and what is it known for?
chat: true
samples: 1
chat_date: auto
chat_variables: {}
match: null
experts:
  - {id: plain, model: null, adapters: [], system: null, template: null, sampling: {}, embedding: null}
ensembles: []
router: null
network:
  topology: chain
  nodes:
    - {id: only, expert: plain, temperature: null, weight: null}
  edges: []
  depth: null
  branching: null
  combiner: null
shard: null
