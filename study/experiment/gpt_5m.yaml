# @package _global_
defaults:
  - shared
  - override /model: gpt_tiny

run:
  tags: [gpt]
model:
  n_layer: 6
  n_embd: 256
  n_head: 4
  n_neurons: null
  shifted_heads: 2
optimizer:
  lr: 4e-3
