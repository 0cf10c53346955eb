# Flat to half way, then a line down to two thirds of the peak.
defaults:
  - base_bitnet
