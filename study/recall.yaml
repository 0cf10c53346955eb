# Associative recall for the smallest model of each family, near and far: 16 jobs.
defaults:
  - config
  - _self_

hydra:
  sweeper:
    params:
      experiment: dragon_1m,plus_1m,gpt_1m,llama_1m
      data: recall
      data.pairs: 8,32
      data.distance: 0,256
