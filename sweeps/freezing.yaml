# What each part learns: train everything, all but the embedding, all but the layers, or the head
# alone: 4 jobs.
#   python -m dragon_exp -m -cn freezing
# To ablate a fine-tuning instead, add run.init_from=RUN.
defaults:
  - config
  - _self_

hydra:
  sweeper:
    params:
      freeze: none,embeddings,layers,all_but_head
