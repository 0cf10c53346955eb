# dragon_25m with shifted keys on half its heads, and a decay that each token sets.
defaults:
  - dragon_25m

mixer: gated
shifted_heads: 2
