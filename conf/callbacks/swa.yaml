# Validate and save the mean of the weights over the last fifth of the steps.
defaults:
  - default

swa: {}
