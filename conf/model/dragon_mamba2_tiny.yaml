# dragon_tiny with model.mixer=mamba2, so that one sweep can hold it beside a GPT.
defaults:
  - dragon_tiny

mixer: mamba2
