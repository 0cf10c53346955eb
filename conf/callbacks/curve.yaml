# The loss curve when the run ends: on the terminal, and as curve.png in the run's folder.
defaults:
  - default

curve: {}
