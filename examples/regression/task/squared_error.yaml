_target_: regression.SquaredError
