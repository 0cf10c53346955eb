# Twelve trials for each transformer on each corpus: the rate, the shape and shifted keys. 48 jobs.
defaults:
  - config
  - _self_

hydra:
  sweeper:
    params:
      experiment: gpt_1m,llama_1m
      data: prose,code
      optimizer.lr: 4e-3,8e-3,1.6e-2
      model.n_embd: 96,128
      model.shifted_heads: 0,2
