defaults:
  - dragon_tiny

mixer:
  _target_: delta_rule.DeltaRule
  rate: 0.5
