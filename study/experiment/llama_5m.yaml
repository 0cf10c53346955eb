# @package _global_
defaults:
  - shared
  - override /model: custom

run:
  tags: [llama]
model:
  _target_: study.llama.Llama
  n_layer: 6
  n_embd: 256
  n_head: 4
  shifted_heads: 2
optimizer:
  lr: 4e-3
trainer: # as the built-in models are by default
  deterministic: true
  capture: true
