# @package _global_
defaults:
  - shared
  - override /model: dragon_tiny

run:
  tags: [dragon]
model:
  n_layer: 6
  n_embd: 256
  n_neurons: 6144
optimizer:
  lr: 4e-3
