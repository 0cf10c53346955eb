# Dragon against a GPT of the same size, over three seeds: 6 jobs. `compare` folds the seeds.
#   python -m dragon_exp -m -cn dragon_vs_gpt
# On a GPU, add model=dragon_25m,gpt_25m.
defaults:
  - config
  - _self_

hydra:
  sweeper:
    params:
      model: dragon_tiny,gpt_tiny
      seed: 0,1,2
