# Times gamma every step_size steps.
defaults:
  - base_step
