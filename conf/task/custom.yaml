# Your own class: task=custom task._target_=my_package.MyClass +task.KEY=VALUE
defaults:
  - base_custom
