# In every sampler, null leaves a key at Optuna's default.
_target_: optuna.samplers.TPESampler
seed: null
n_startup_trials: 10 # drawn at random
n_ei_candidates: 24
multivariate: false
constant_liar: false
# Optuna has deprecated these.
consider_prior: null
prior_weight: null
consider_magic_clip: null
consider_endpoints: null
warn_independent_sampling: null
