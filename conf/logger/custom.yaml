# Any Lightning logger: logger._target_=lightning.pytorch.loggers.CSVLogger
defaults:
  - base_custom
