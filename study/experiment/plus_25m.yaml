# @package _global_
defaults:
  - shared
  - override /model: dragon_plus_tiny

run:
  tags: [plus]
model:
  n_layer: 6
  n_embd: 256
  n_neurons: 32768
optimizer:
  lr: 2e-3
