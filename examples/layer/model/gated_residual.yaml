# It has all of dragon_tiny's keys, and `start`, which goes to the subclass's constructor.
defaults:
  - dragon_tiny

_target_: gated_residual.GatedResidual
start: 1.0
