# AdamW as BitNet b1.58 uses it: a shorter second moment, and a decay that ends at 0.
defaults:
  - base_bitnet
