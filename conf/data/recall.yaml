# Generated associative recall: pairs of a key and a value, and later each key again.
defaults:
  - base_recall
