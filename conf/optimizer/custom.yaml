# Your own class: optimizer=custom optimizer._target_=my_package.MyClass +optimizer.KEY=VALUE
defaults:
  - base_custom
