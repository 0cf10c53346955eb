# Twelve trials for each Dragon on each corpus: the rate, the depth and the heads. 48 jobs.
defaults:
  - config
  - _self_

hydra:
  sweeper:
    params:
      experiment: dragon_1m,plus_1m
      data: prose,code
      optimizer.lr: 4e-3,8e-3,1.6e-2
      model.n_layer: 4,8
      model.n_head: 4,8
