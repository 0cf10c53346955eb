# A pipeline that runs every forward pass, then every backward pass.
defaults:
  - base_gpipe
