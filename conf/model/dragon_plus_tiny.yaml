# dragon_tiny with shifted keys on half its heads, and a decay that each token sets.
defaults:
  - dragon_tiny

mixer: gated
shifted_heads: 2
