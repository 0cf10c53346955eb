# @package _global_
# What all models of the study share: one pass over 50.3 million bytes, with Muon.
defaults:
  - override /optimizer: muon
  - override /schedule: wsd
  - override /callbacks: none

data:
  batch_size: 32
optimizer:
  betas: [0.9, 0.99]
  clip_norm: 1.0
schedule:
  warmup_steps: 30
  decay_fraction: 0.7
checkpoint:
  every: 1024
  keep_last: 1
trainer:
  max_steps: 3072
  val_every: 0
  log_every: 64
