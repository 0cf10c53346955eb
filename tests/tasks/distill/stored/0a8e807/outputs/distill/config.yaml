seed: 0
model:
  name: dragon_vision
  n_layer: 2
  n_embd: 4
  n_head: 2
  dropout: 0.1
  n_neurons: 16
  image_size: 8
  patch_size: 4
  n_features: 8
data:
  name: images
  batch_size: 4
  micro_batch_size: null
  path: /tmp/example/images
  val_path: null
  image_size: 8
  crops: 16
  min_area: 0.02
  augment: true
  val_fraction: 0.2
  val_max_tokens: 16
  cache_dir: /tmp/example/cache
task:
  name: distill
  teacher: /tmp/example/teacher
  features: cached
  cache_max_gb: 10.0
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
  name: distill
  dir: null
  tags: []
  mode: auto
  init_from: null
