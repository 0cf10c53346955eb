# Predict the next token, in independent windows.
defaults:
  - base_lm
