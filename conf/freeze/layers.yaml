# @package groups
# Train the embedding and the head alone.
layers:
  match: "re:^(?!embed|lm_head)"
  freeze_from: 0
