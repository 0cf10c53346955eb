# @package _global_
# Written by python -m study.tune.
defaults:
- plus
model:
  n_embd: 768
  n_head: 8
  n_neurons: 10880
  weight_sets: 1
  rope_base: 65536.0
  shifted_heads: 4
optimizer:
  lr: 0.002
