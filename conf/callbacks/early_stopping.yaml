# End the run when the validation loss stops falling.
defaults:
  - default

early_stopping: {}
