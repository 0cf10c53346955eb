# @package groups
# Train the output head alone: a linear probe.
body:
  match: "re:^(?!lm_head)"
  freeze_from: 0
