# @package _global_
# 851,968 parameters.
defaults:
  - study
  - override /model: dragon_tiny

model:
  n_embd: 128
  n_neurons: 2048
  dropout: 0.1
optimizer:
  lr: 3.2e-2
