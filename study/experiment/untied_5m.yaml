# @package _global_
# Written by python -m study.tune.
defaults:
- untied
model:
  n_embd: 256
  n_head: 4
  n_layer: 6
  weight_sets: 6
  n_neurons: 1024
  shifted_heads: 1
optimizer:
  lr: 0.004
