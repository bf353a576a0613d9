# The stock config. A group can switch those listed before it: `backend` switches `kernels`.
defaults:
  - model: stock
  - arithmetic: float32
  - kernels: auto
  - backend: auto
  - sampling: greedy
  - kv_cache: paged
  - scheduler: standard
  - speculative: none
  - diagnostics: none
  - adapters: none
  - hot_swap: null
  - server: null
  - task: generate
  - launcher: null
  - sweeper: null
  - _self_

schema_version: 2
notes: null
tags: []
seed: 0
interventions: []
output:
  dir: auto
