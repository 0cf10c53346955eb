# @package _global_
# Fine-tune on rewards: GDPO, or GRPO with task.algorithm=grpo. For data=sudoku or data=prompts.
defaults:
  - base_gdpo@task

# Pretraining's rate, on the answers to two prompts, undoes what a model has learned.
optimizer:
  lr: 1e-4
data:
  batch_size: 64
