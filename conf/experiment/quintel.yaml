# Find a 15 x 15 board with 101 filled cells and every symmetry.  doppler run experiment=quintel
defaults: [base, task: energy]

task:
  problem:
    size: 15
    symmetry: {diagonal: true}
    count: {weight: 0.02, target: 101}
    center: {weight: 1.0, target: 1.0}
    binarize: {weight: 0.1}
    optimizer: {name: adam, step_size: 0.1, beta1: 0.9, beta2: 0.999, eps: 1.0e-8}
    loop: {max_steps: 1000}
