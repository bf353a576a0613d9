defaults: [energy/common]

problem:
  name: row_head
  manifest: ???
  head: main
  data: ???
  activation: sigmoid
  steps: 3
  step_size: 0.08
  energy_scale: 1.0
