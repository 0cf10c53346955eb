# The same training text, with the part that is reported.
defaults:
  - code

val_path: outputs/corpora/code/test.jsonl
