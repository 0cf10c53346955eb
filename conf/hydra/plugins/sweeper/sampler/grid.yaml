_target_: optuna.samplers.GridSampler
_partial_: true # its grid comes from the swept keys
