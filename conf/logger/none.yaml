# metrics.jsonl alone.
defaults:
  - base_none
