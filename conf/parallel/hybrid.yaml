# Groups of tensor_size ranks split the neurons; FSDP or DDP joins the groups.
defaults:
  - base_hybrid
