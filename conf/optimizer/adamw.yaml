# Adam with decoupled weight decay.
defaults:
  - base_adamw
