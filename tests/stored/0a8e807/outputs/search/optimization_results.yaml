name: optuna
best_params:
  optimizer.lr: 0.0051902630176951636
best_value: 5.5274175560992695
