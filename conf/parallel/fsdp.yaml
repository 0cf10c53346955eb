# Weights, gradients and optimizer state are sharded over all ranks (FSDP2).
defaults:
  - base_fsdp
