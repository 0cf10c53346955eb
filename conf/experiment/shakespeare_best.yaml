# @package _global_
# The lowest loss that we found on tiny Shakespeare within a minute of an H100's steps.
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
