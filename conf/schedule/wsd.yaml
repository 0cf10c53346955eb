# Warm-up, stable, decay: flat, then a line over the last decay_fraction.
defaults:
  - base_wsd
