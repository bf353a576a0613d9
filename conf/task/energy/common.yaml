# @package task
# What the three problems share. None has a language model.
defaults:
  - override /model@_global_.model: null
  - override /kernels@_global_.kernels: null
  - override /sampling@_global_.sampling: null
  - override /speculative@_global_.speculative: null
  - override /kv_cache@_global_.kv_cache: null
  - override /scheduler@_global_.scheduler: null
  - override /diagnostics@_global_.diagnostics: null
  - override /adapters@_global_.adapters: null

name: energy
dtype: f32
