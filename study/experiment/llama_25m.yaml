# @package _global_
defaults:
  - shared
  - override /model: custom

run:
  tags: [llama]
model:
  _target_: study.llama.Llama
  n_layer: 8
  n_embd: 512
  n_head: 8
  shifted_heads: 4
optimizer:
  lr: 2e-3
trainer: # as the built-in models are by default
  deterministic: true
  capture: true
