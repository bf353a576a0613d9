# Does Adam solve a board in fewer steps than descent?  doppler sweep experiment=quintel_optimizers
defaults: [base, task: energy]

task:
  problem:
    binarize: {weight: 0.1}
    loop: {max_steps: 500}
sweep:
  grid:
    task.problem.optimizer:
      - {name: descent}
      - {beta1: 0.9, beta2: 0.999, eps: 1.0e-8, name: adam}
    seed: range(3)
