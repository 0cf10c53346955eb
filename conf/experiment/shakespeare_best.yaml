# @package _global_
# Tiny Shakespeare in 14 s of an H100's steps, with a fixed decay. shakespeare_plus gets lower.
defaults:
  - shakespeare_fast
  - _self_

model:
  n_layer: 6
  n_embd: 128
  dropout: 0.45
optimizer:
  lr: 6e-3
  weight_decay: 1.6
trainer:
  max_steps: 3000
