# @package groups
# Keep the token embedding. Thaw it with groups.embed.freeze_until=STEP.
embed:
  freeze_from: 0
