# An Optuna search. The keys are those of Hydra's Optuna plug-in, which need not be installed.
defaults:
  - sampler: tpe
  - _self_

_target_: hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper # only a name: never imported
n_trials: 20
n_jobs: 2 # trials proposed at a time
params: null # KEY: VALUES, as on the command line
search_space: null # the older form of params: KEY: {type, low, high, log, step, choices}
custom_search_space: null # the dotted name of a function (config, trial) that suggests more keys
storage: null # a database address, such as sqlite:///study.db
study_name: null
direction: minimize # no other value is allowed
max_failure_rate: 0.0 # no other value is allowed
