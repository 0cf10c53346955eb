# dragon_tiny with model.mixer=gated, so that one sweep can hold it beside a GPT.
defaults:
  - dragon_tiny

mixer: gated
