# DeepSpeed's pipeline engine: one forward, one backward (1F1B).
defaults:
  - base_deepspeed_pipeline
