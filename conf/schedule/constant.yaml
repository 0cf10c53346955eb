# The peak rate throughout.
defaults:
  - base_constant
