# @package _global_
# A LightningModule's own configure_optimizers, with its scheduler.
defaults:
  - base_module@optimizer
  - override /schedule: none
