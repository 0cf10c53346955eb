# @package _global_
# Written by python -m study.tune.
defaults:
- llama
model:
  n_embd: 512
  n_head: 8
  n_layer: 8
  n_neurons: 1368
  shifted_heads: 6
optimizer:
  lr: 0.002
