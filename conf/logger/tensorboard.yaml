# Event files in the run folder: tensorboard --logdir outputs
defaults:
  - base_tensorboard
