# Your own class: model=custom model._target_=my_package.MyClass +model.KEY=VALUE
defaults:
  - base_custom
