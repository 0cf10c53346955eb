# Keep every activation: the fastest.
recompute_every: 0
lean: false
