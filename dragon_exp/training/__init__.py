"""What each rank does: the LightningModule, its callbacks and its loggers."""
