# transformers' Llama, from scratch. As many parameters as dragon_25m, within 1%.
defaults:
  - base_hf

architecture: llama
options:
  num_hidden_layers: 8
  hidden_size: 512
  num_attention_heads: 8
  intermediate_size: 1344
