# @package _global_
# Written by python -m study.tune.
defaults:
- plus
model:
  n_embd: 384
  n_head: 8
  n_neurons: 4032
  weight_sets: 1
  rope_base: 65536.0
  shifted_heads: 4
optimizer:
  lr: 0.004
