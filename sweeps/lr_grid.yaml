# A learning-rate grid for AdamW and Muon: 8 jobs.
#   python -m dragon_exp -m -cn lr_grid
defaults:
  - config
  - _self_

hydra:
  sweeper:
    params:
      optimizer: adamw,muon
      optimizer.lr: 3e-4,1e-3,3e-3,1e-2
