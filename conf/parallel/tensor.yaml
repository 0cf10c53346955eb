# Dragon's neurons are split over the ranks.
defaults:
  - base_tensor
