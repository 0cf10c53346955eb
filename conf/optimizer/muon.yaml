# Muon for the hidden matrices and AdamW for the rest, on one learning rate.
defaults:
  - base_muon
