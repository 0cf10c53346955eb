# Reviews, news and speeches, with the part on which settings are chosen.
defaults:
  - text

path: outputs/corpora/prose/train.jsonl
val_path: outputs/corpora/prose/val.jsonl
seq_len: 512
