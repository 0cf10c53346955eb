# Short runs that time each model: 18 jobs. They need the GPU to themselves.
defaults:
  - config
  - _self_

hydra:
  sweeper:
    params:
      experiment: >-
        dragon_1m,plus_1m,delta_1m,untied_1m,gpt_1m,llama_1m,
        dragon_5m,plus_5m,delta_5m,untied_5m,gpt_5m,llama_5m,
        dragon_25m,plus_25m,delta_25m,untied_25m,gpt_25m,llama_25m
      data: prose
      data.val_max_tokens: 512
      trainer.max_steps: 96
      trainer.log_every: 16
