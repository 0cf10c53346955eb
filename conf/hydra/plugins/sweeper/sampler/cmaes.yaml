_target_: optuna.samplers.CmaEsSampler
seed: null
independent_sampler: null
warn_independent_sampling: true
consider_pruned_trials: false
use_separable_cma: false
source_trials: null
# Optuna has deprecated these.
x0: null
sigma0: null
restart_strategy: null
inc_popsize: null
