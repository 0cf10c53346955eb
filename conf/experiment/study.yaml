# @package _global_
# What the models of sweeps/study.yaml share: 8.2 million bytes of tiny Shakespeare, and Muon.
defaults:
  - override /data: shakespeare
  - override /optimizer: muon
  - override /schedule: wsd

model:
  n_layer: 4
  n_head: 4
data:
  seq_len: 256
  batch_size: 32
optimizer:
  betas: [0.9, 0.99]
  clip_norm: 1.0
schedule:
  warmup_steps: 30
  decay_fraction: 0.7
trainer:
  max_steps: 1000
  val_every: 200
  log_every: 50
