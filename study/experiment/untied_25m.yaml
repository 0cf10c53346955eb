# @package _global_
# Written by python -m study.tune.
defaults:
- untied
model:
  n_embd: 512
  n_head: 4
  n_layer: 8
  weight_sets: 8
  n_neurons: 2048
  shifted_heads: 1
optimizer:
  lr: 0.002
