# @package _global_
# 3,276,800 parameters.
defaults:
  - study
  - override /model: dragon_tiny

model:
  n_embd: 256
  n_neurons: 4096
  dropout: 0.3
optimizer:
  lr: 3.2e-2
