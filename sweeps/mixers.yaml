# Each mixer in the same Dragon, for one pass over 20.5 million bytes: 7 jobs, for a GPU.
#   python -m dragon_exp -m -cn mixers data.path=CORPUS run.dir=outputs/mixers
#   python -m dragon_exp compare outputs/mixers
defaults:
  - config
  - override experiment: one_pass
  - _self_

hydra:
  sweeper:
    params:
      model.mixer: linear,gated,delta,rwkv8,mamba1,mamba2,mamba3
