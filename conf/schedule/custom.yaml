# A function of the step, or a torch LRScheduler:
# schedule=custom schedule._target_=my_package.my_function +schedule.KEY=VALUE
defaults:
  - base_custom
