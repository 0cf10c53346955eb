# @package _global_
defaults:
  - shared
  - override /model: custom

run:
  tags: [llama]
model:
  _target_: study.llama.Llama
  n_layer: ${round:${div:65536,${pow:${model.n_embd},2}}} # 4, or as many as keep the size
  n_embd: 128
  n_head: 4
  shifted_heads: 2
optimizer:
  lr: 8e-3
trainer: # as the built-in models are by default
  deterministic: true
  capture: true
