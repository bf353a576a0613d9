name: optuna
metric: ???
direction: ???
trials: 20
batch: 1
sampler: tpe
seed: 0
