# Keep none of Dragon's neuron-sized activations between forward and backward.
recompute_every: 0
lean: true
