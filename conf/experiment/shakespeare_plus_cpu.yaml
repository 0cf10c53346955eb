# @package _global_
# Tiny Shakespeare within two minutes on two CPU cores, with dragon_plus.
defaults:
  - override /model: dragon_plus_tiny
  - override /data: shakespeare
  - override /optimizer: muon
  - override /schedule: wsd

model:
  n_layer: 2
  n_embd: 96
  n_neurons: 768
data:
  seq_len: 256
  batch_size: 4
optimizer:
  lr: 3e-3
  betas: [0.9, 0.99]
  clip_norm: 1.0
schedule:
  warmup_steps: 30
  decay_fraction: 0.7
trainer:
  max_steps: 1200
  val_every: 0
