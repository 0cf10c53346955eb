# A 1F1B pipeline with several ranges of layers on each rank.
defaults:
  - base_interleaved
