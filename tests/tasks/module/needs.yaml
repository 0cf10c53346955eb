task=module: [model=custom, model._target_=my.Module]
optimizer=module: [model=custom, model._target_=my.Module]
