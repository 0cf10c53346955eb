# @package _global_
defaults:
  - shared
  - override /model: dragon_plus_tiny

run:
  tags: [plus]
model:
  n_layer: 6
  n_embd: 128
  n_neurons: 2048
optimizer:
  lr: 8e-3
