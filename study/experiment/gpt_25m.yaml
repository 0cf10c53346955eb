# @package _global_
defaults:
  - shared
  - override /model: gpt_tiny

run:
  tags: [gpt]
model:
  n_layer: 8
  n_embd: 512
  n_head: 8
  n_neurons: null
  shifted_heads: 4
optimizer:
  lr: 2e-3
