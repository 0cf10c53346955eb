# Every rank holds the model; gradients are summed.
defaults:
  - base_ddp
