# @package _global_
# 851,968 parameters.
defaults:
  - study
  - override /model: gpt_tiny

model:
  n_embd: 128
  n_neurons: null
  dropout: 0
optimizer:
  lr: 1.6e-2
