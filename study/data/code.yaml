# Python from nine libraries, with the part on which settings are chosen.
defaults:
  - text

path: outputs/corpora/code/train.jsonl
val_path: outputs/corpora/code/val.jsonl
seq_len: 512
