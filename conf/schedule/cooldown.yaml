# Flat until the step at which the run was forked, then a line to final_scale.
defaults:
  - base_cooldown
