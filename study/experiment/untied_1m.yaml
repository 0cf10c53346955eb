# @package _global_
# Written by python -m study.tune.
defaults:
- untied
model:
  n_embd: 96
  n_head: 4
  n_layer: 7
  weight_sets: 7
  n_neurons: 400
  shifted_heads: 2
optimizer:
  lr: 0.008
