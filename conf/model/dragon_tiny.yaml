# 131K parameters: trains in a minute on a laptop's CPU.
defaults:
  - base_dragon

n_layer: 4
n_embd: 64
n_head: 4
n_neurons: 512
