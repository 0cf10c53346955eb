# The largest model of the BDH paper's scaling study.
defaults:
  - base_dragon

n_layer: 8
n_embd: 256
n_head: 4
n_neurons: 1048576
dropout: 0.1
