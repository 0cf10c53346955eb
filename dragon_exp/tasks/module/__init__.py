"""`task=module` and `optimizer=module`: a LightningModule's own steps, and its optimizer."""
