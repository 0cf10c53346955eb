# One process.
defaults:
  - base_single
