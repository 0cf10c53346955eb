# Optuna has merged its MOTPE sampler into TPE.
defaults:
  - tpe
  - _self_

n_ehvi_candidates: 24
n_ei_candidates: ${.n_ehvi_candidates}
