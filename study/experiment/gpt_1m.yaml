# @package _global_
defaults:
  - shared
  - override /model: gpt_tiny

run:
  tags: [gpt]
model:
  n_layer: ${round:${div:65536,${pow:${model.n_embd},2}}} # 4, or as many as keep the size
  n_embd: 128
  n_head: 4
  n_neurons: null
  shifted_heads: 2
optimizer:
  lr: 8e-3
