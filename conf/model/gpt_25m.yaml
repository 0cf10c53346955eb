# As many parameters as dragon_25m, within 1%.
defaults:
  - base_gpt

n_layer: 8
n_embd: 512
n_head: 8
dropout: 0.1
