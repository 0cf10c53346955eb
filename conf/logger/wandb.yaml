# Weights & Biases: online when you are logged in, otherwise offline.
defaults:
  - base_wandb
