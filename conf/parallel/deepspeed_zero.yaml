# DeepSpeed ZeRO, stage 1, 2 or 3.
defaults:
  - base_deepspeed_zero
