defaults: [tiny, _self_, override hydra/sweeper: optuna]
hydra:
  sweeper:
    n_trials: 2
    n_jobs: 1
    params:
      optimizer.lr: tag(log, interval(1e-3, 1e-2))
