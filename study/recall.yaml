# Associative recall for the smallest model of each family, near and far: 24 jobs.
defaults:
  - config
  - _self_

hydra:
  sweeper:
    params:
      experiment: dragon_1m,plus_1m,delta_1m,untied_1m,gpt_1m,llama_1m
      data: recall
      data.pairs: 16,64
      data.distance: 0,256
      trainer.max_steps: 1024
      trainer.compile: false
