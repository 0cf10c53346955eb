"""The LightningModule, and one file an objective."""
