_target_: regression.TwoParameters
