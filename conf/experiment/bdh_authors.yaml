# @package _global_
# The model and the settings of the BDH authors' training script. For a GPU.
defaults:
  - override /model: dragon_25m
  - override /data: shakespeare
  - override /schedule: constant

data:
  batch_size: 32
  seq_len: 512
schedule:
  warmup_steps: 0
trainer:
  max_steps: 3000
  val_every: 100
