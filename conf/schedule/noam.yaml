# The Transformer paper's inverse square root. optimizer.lr is its factor: try 0.2.
defaults:
  - base_noam
