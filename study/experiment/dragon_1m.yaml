# @package _global_
defaults:
  - shared
  - override /model: dragon_tiny

run:
  tags: [dragon]
model:
  n_layer: 6
  n_embd: 128
  n_neurons: 2048
optimizer:
  lr: 8e-3
