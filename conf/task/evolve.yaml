defaults:
  - override /speculative@_global_.speculative: null

name: evolve
mode: generate
prompts: ???
chat: true
samples: 1
chat_date: auto
chat_variables: {}
match: contains
experts:
  - {id: plain, model: null, adapters: [], system: null, template: null, sampling: {}, embedding: null}
ensembles: []
router: null
fitness:
  metric: accuracy
  goal: max
  node_cost: 0.0
space:
  topologies: [chain, mesh, tree, dag]
  combiners: [voting, weighted]
  max_nodes: 4
  temperature: {min: 0.0, max: 1.0}
search:
  population: 20
  generations: 10
  elites: 2
  tournament: 3
  crossover_rate: 0.7
  mutation_rate: 0.1
  mutation_step: 0.2
