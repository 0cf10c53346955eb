# @package _global_
# The plainest path, for a debugger or to check a fast one: one CPU process, fp32, no compiler.
defaults:
  - override /parallel: single
  - override /logger: none

trainer:
  accelerator: cpu
  precision: fp32
  compile: false
  log_every: 1
