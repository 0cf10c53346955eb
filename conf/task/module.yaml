# A LightningModule's own training_step, validation_step, self.log and hooks.
defaults:
  - base_module
