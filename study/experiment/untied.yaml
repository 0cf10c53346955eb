# @package _global_
# dragon_delta with a weight set for each layer, which takes about a transformer's FLOPs.
defaults:
  - delta

run:
  tags: [untied]
