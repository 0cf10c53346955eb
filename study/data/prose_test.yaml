# The same training text, with the part that is reported.
defaults:
  - prose

val_path: outputs/corpora/prose/test.jsonl
