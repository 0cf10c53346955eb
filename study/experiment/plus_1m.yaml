# @package _global_
# Written by python -m study.tune.
defaults:
- plus
model:
  n_embd: 160
  n_head: 8
  n_neurons: 1600
  weight_sets: 1
  rope_base: 65536.0
  shifted_heads: 4
optimizer:
  lr: 0.008
