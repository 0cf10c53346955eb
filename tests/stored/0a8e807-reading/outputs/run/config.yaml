seed: 0
model:
  name: dragon
  n_layer: 1
  n_embd: 4
  n_head: 2
  dropout: 0.0
  n_neurons: 16
  decay: none
  decay_slopes: null
  executor: auto
  residual: plain
  layers_per_block: 2
  residual_heads: 4
  quant:
    weights: none
    encoder: null
    encoder_v: null
    decoder: null
    scale: tensor
    activations: none
    saved: none
    state: none
data:
  name: text
  batch_size: 4
  micro_batch_size: null
  path: /tmp/example/data
  val_path: null
  url: null
  sha256: null
  dataset: null
  dataset_config: null
  dataset_revision: null
  dataset_split: train
  dataset_val_split: null
  dataset_max_rows: null
  encoding: utf-8-sig
  tokenizer: /tmp/example/tokenizer.json
  separator: '


    '
  text_field: text
  prompt_field: prompt
  completion_field: completion
  seq_len: 8
  val_fraction: 0.1
  val_max_tokens: 2000000
  cache_dir: null
task:
  name: lm
optimizer:
  name: adamw
  lr: 0.01
  weight_decay: 0.1
  weight_decay_final: null
  clip_norm: null
  clip_value: null
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
schedule:
  name: cosine
  warmup_steps: 2
  total_steps: 8
  final_scale: 0.1
groups: {}
parallel:
  name: single
  devices: auto
  num_nodes: 1
  backend: auto
memory:
  recompute_every: 0
  lean: false
  offload: none
  budget_mb: null
callbacks: {}
logger:
  name: none
trainer:
  max_steps: 8
  stop_at: 4
  max_time: null
  val_every: 4
  log_every: 1
  accelerator: cpu
  precision: fp32
  compile: false
  capture: auto
  deterministic: auto
  profile_steps: 0
checkpoint:
  every: 500
  every_minutes: 30.0
  keep_last: 1
  keep_best: 1
  format: full
  async_write: false
run:
  root: /tmp/example/outputs
  name: run
  dir: null
  tags: []
  mode: auto
  init_from: null
