# @package task
# What a board and an L2 state share.
defaults: [/task/energy/common]

problem:
  initial: {distribution: normal, scale: 1.0}
  optimizer: {name: descent, step_size: 0.1}
  loop:
    max_steps: 64
    min_steps: 4
    threshold: 1.0e-4
    stall: {steps: 50, min_decrease: 1.0e-7}
    history_every: 1
    readback_every: 64
