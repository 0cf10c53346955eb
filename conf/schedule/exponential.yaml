# Times gamma at every step.
defaults:
  - base_exponential
