# @package _global_
# What `make run` trains: a small dragon_plus that writes recognizable text within two minutes on two cores.
defaults:
  - override /model: dragon_plus_tiny
  - override /optimizer: muon
  - override /schedule: wsd
  - override /callbacks: curve

model:
  n_layer: 2
  n_embd: 96
  n_neurons: 768
data:
  tokenizer: bpe
  vocab_size: 2048
  seq_len: 128
  batch_size: 8
  val_max_tokens: 16384
optimizer:
  lr: 3e-3
  betas: [0.9, 0.99]
  clip_norm: 1.0
schedule:
  warmup_steps: 30
  decay_fraction: 0.7
trainer:
  max_steps: 800
  val_every: 100
  log_every: 2
callbacks:
  samples:
    tokens: 160
    temperature: 0.7
