# dragon_tiny with model.mixer=rwkv8, so that one sweep can hold it beside a GPT.
defaults:
  - dragon_tiny

mixer: rwkv8
