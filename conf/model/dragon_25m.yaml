# The default model of the BDH authors' code.
defaults:
  - base_dragon

n_layer: 6
n_embd: 256
n_head: 4
n_neurons: 32768
dropout: 0.1
