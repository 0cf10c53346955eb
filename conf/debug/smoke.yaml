# @package _global_
# A few steps, a short validation and a checkpoint: does this config run?
defaults:
  - override /logger: none

trainer:
  max_steps: 4
  max_tokens: null
  max_epochs: null
  log_every: 1
  val_every: 2
data:
  val_max_tokens: 2048
