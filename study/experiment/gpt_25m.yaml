# @package _global_
# Written by python -m study.tune.
defaults:
- gpt
model:
  n_embd: 512
  n_head: 8
  n_layer: 8
  n_neurons: 2048
  shifted_heads: 4
optimizer:
  lr: 0.004
