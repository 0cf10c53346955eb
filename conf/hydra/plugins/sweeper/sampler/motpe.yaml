# Optuna has merged its MOTPE sampler into TPE.
_target_: optuna.samplers.TPESampler
seed: null
n_startup_trials: 10 # drawn at random
n_ehvi_candidates: 24
n_ei_candidates: ${.n_ehvi_candidates}
multivariate: false
constant_liar: false
# Optuna has deprecated these.
consider_prior: null
prior_weight: null
consider_magic_clip: null
consider_endpoints: null
