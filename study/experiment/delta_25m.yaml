# @package _global_
# Written by python -m study.tune.
defaults:
- delta
model:
  n_embd: 512
  n_head: 8
  n_neurons: 16384
  weight_sets: 1
  rope_base: 65536.0
  shifted_heads: 4
optimizer:
  lr: 0.002
