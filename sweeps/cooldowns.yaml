# Cool one trunk down to three lengths: 3 jobs, which share the trunk's steps.
#   python -m dragon_exp schedule=constant run.name=trunk
#   python -m dragon_exp -m -cn cooldowns run.fork_from=outputs/trunk
# The lengths count from the trunk's start. For a trunk of 650 steps or more, give your own,
# as in trainer.max_steps=11000,12000,14000.
defaults:
  - config
  - override schedule: cooldown
  - _self_

hydra:
  sweeper:
    params:
      trainer.max_steps: 650,700,800
