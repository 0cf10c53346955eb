# A causal language model from transformers: model=hf model.pretrained=NAME_OR_FOLDER
defaults:
  - base_hf
