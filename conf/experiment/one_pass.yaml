# @package _global_
# A Dragon of 3.3M parameters reads 20.5 million bytes. Give it a corpus of at least that size.
defaults:
  - override /optimizer: muon
  - override /schedule: wsd

model:
  n_layer: 6
  n_embd: 256
  n_neurons: 4096
data:
  seq_len: 512
  batch_size: 32
  val_fraction: 0.01
optimizer:
  lr: 4e-3
  betas: [0.9, 0.99]
  clip_norm: 1.0
schedule:
  warmup_steps: 30
  decay_fraction: 0.7
trainer:
  max_steps: 1250
  val_every: 0
  log_every: 50
