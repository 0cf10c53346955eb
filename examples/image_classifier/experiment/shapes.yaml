# @package _global_
defaults:
  - override /model: custom
  - override /data: custom
  - override /optimizer: module
  - override /task: module

model:
  _target_: classifier.Classifier
  width: 16
  lr: 1e-2
data:
  _target_: classifier.ShapesDataModule
  size: 2560
  batch_size: 32
trainer:
  max_epochs: 4
  val_every: 64
