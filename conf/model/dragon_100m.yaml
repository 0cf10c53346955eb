# The BDH paper scales the neurons alone, at 8 layers.
defaults:
  - base_dragon

n_layer: 8
n_embd: 256
n_head: 4
n_neurons: 131072
dropout: 0.1
