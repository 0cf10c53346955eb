# @package _global_
# Written by python -m study.tune.
defaults:
- llama
model:
  n_embd: 256
  n_head: 4
  n_layer: 6
  n_neurons: 680
  shifted_heads: 3
optimizer:
  lr: 0.004
