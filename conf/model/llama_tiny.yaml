# transformers' Llama, from scratch. As many parameters as dragon_tiny, within 1%.
defaults:
  - base_hf

architecture: llama
options:
  num_hidden_layers: 4
  hidden_size: 48
  num_attention_heads: 4
  intermediate_size: 120
