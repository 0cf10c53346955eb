# @package _global_
# 3,276,800 parameters.
defaults:
  - study
  - override /model: gpt_tiny

model:
  n_embd: 256
  n_neurons: null
  dropout: 0.1
optimizer:
  lr: 4e-3
