# A bundle: pretrain on Python's standard library, fine-tune on Tiny Shakespeare with the embedding
# frozen, then thaw it.
#   python -m dragon_exp bundle pretrain_finetune
# For your own text, add finetune:data.path=FILE thaw:data.path=FILE.
bundle_format: 1
name: pretrain_finetune
overrides:
  - schedule.warmup_steps=20
stages:
  - name: pretrain
    overrides:
      - trainer.max_steps=500
      - optimizer.lr=3e-3
  - name: finetune
    init_from: pretrain
    overrides:
      - data=shakespeare
      - freeze=embeddings
      - trainer.max_steps=200
      - optimizer.lr=2e-3
  - name: thaw
    init_from: finetune
    overrides:
      - data=shakespeare
      - trainer.max_steps=100
      - optimizer.lr=5e-4
