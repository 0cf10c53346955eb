# @package _global_
# The lowest loss that we found on tiny Shakespeare within a minute of a GPU's steps, with dragon_plus.
defaults:
  - shakespeare_best
  - _self_

model:
  decay: none
  mixer: gated
  shifted_heads: 2
data:
  seq_len: 2048
  batch_size: 4
