# dragon_tiny with shifted keys on half its heads, so that one sweep can hold it beside a GPT.
defaults:
  - dragon_tiny

shifted_heads: 2
