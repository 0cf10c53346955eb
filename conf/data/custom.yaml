# Your own class: data=custom data._target_=my_package.MyClass +data.KEY=VALUE
defaults:
  - base_custom
