# Stochastic gradient descent, with optional momentum.
defaults:
  - base_sgd

lr: 0.1
