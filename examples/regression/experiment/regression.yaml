# @package _global_
defaults:
  - override /model: two_parameters
  - override /data: targets
  - override /task: squared_error
  - override /optimizer: sgd
  - override /schedule: constant

optimizer:
  lr: 0.1
  momentum: 0.0
schedule:
  warmup_steps: 0
groups:
  frozen: # a group matches the module of its name
    freeze_from: 0
trainer:
  max_steps: 60
  val_every: 20
