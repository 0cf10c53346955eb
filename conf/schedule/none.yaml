# The rate is left alone: constant, without a warm-up.
defaults:
  - base_constant
  - _self_

warmup_steps: 0
