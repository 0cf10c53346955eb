# @package _global_
# Written by python -m study.tune.
defaults:
- dragon
model:
  n_embd: 768
  n_head: 2
  n_neurons: 10864
  weight_sets: 1
  rope_base: 128.0
  shifted_heads: 0
optimizer:
  lr: 0.002
