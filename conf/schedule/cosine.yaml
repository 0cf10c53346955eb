# Half a cosine down to final_scale.
defaults:
  - base_cosine
