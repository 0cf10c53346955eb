# @package _global_
# Written by python -m study.tune.
defaults:
- gpt
model:
  n_embd: 256
  n_head: 4
  n_layer: 6
  n_neurons: 1024
  shifted_heads: 2
optimizer:
  lr: 0.004
