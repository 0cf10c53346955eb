_target_: regression.Targets
size: 200
noise: 0.01
batch_size: 8 # the framework's own key: rows in a step, over all ranks
