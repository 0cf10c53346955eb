# As many parameters as dragon_tiny, within 1%.
defaults:
  - base_gpt

n_layer: 4
n_embd: 48
n_head: 4
n_neurons: 184
