# @package _global_
# Two layers learn to look up eight pairs. Watch val/accuracy.
defaults:
  - override /data: recall

model:
  n_layer: 2
data:
  batch_size: 32
optimizer:
  lr: 3e-3
  clip_norm: 1.0
trainer:
  max_steps: 2000
  val_every: 200
