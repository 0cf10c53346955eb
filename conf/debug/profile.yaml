# @package _global_
# A trace of five steps in the run's folder. Uncaptured, so that each kernel shows its operator.
defaults:
  - override /logger: none
  - override /callbacks: none

trainer:
  max_steps: 10
  max_tokens: null
  max_epochs: null
  profile_steps: 5
  capture: false
data:
  val_max_tokens: 2048
