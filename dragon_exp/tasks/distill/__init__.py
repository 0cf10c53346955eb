"""`task=distill`: a vision Dragon that learns the features of DINOv2."""
