# The Quintel board solver. energy_l2 and energy_head are the task's other problems.
defaults: [energy/relaxing]

problem:
  name: quintel
  size: 5
  symmetry: {weight: 1.0, mirror_x: true, mirror_y: true, diagonal: false}
  count: {weight: 0.2, target: auto}
  center: null
  binarize: {weight: 0.01}
  clamp: {min: 0.0, max: 1.0}
