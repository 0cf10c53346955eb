# A line down to final_scale.
defaults:
  - base_linear
