# FSDP within groups of shard_size ranks, replicas across them.
defaults:
  - base_hsdp
