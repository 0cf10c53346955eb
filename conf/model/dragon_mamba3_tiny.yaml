# dragon_tiny with model.mixer=mamba3, so that one sweep can hold it beside a GPT.
defaults:
  - dragon_tiny

mixer: mamba3
