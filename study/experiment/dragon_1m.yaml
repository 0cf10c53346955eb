# @package _global_
# Written by python -m study.tune.
defaults:
- dragon
model:
  n_embd: 128
  n_head: 4
  n_neurons: 2048
  weight_sets: 1
  rope_base: 1024.0
  shifted_heads: 0
optimizer:
  lr: 0.016
