# Every key and its default is in docs/keys.md. `base_*` are the schema's dataclasses.
defaults:
  - base_config
  - _self_
  - model: dragon_tiny
  - data: text
  - schedule: cosine
  - optimizer: adamw
  - task: lm
  - freeze: none
  - parallel: single
  - memory: default
  - callbacks: default
  - logger: wandb
  - experiment: null
  - debug: null
