defaults: [energy/relaxing]

problem:
  name: l2
  shape: [64, 64, 1]
  scale: 1.0
  target: {distribution: normal, scale: 1.0}
