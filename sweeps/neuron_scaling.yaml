# Dragon's loss against its number of neurons, at one width and token budget: 5 jobs.
#   python -m dragon_exp -m -cn neuron_scaling
defaults:
  - config
  - _self_

hydra:
  sweeper:
    params:
      model.n_neurons: 128,256,512,1024,2048
