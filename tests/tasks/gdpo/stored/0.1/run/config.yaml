seed: 0
model:
  name: dragon
  n_layer: 2
  n_embd: 4
  n_head: 2
  dropout: 0.1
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
  name: prompts
  batch_size: 16
  micro_batch_size: null
  val_prompts: 512
  val_max_tokens: 2000000
  path: /tmp/example/sums.jsonl
  val_path: null
  encoding: utf-8-sig
  tokenizer: /tmp/tok/tokenizer.json
  prompt_field: prompt
  completion_field: completion
  stop: '

    '
  max_prompt_tokens: 2048
  val_fraction: 0.3
task:
  name: gdpo
  algorithm: gdpo
  group_size: 8
  updates_per_batch: 3
  max_answer_tokens: null
  temperature: 1.0
  val_temperature: 1.0
  hard_reward: exact_match
  easy_reward: matching_characters
  hard_weight: 1.0
  easy_weight: 1.0
  gate: 'off'
  gate_threshold: 1.0
  gate_percentile: 0.5
  advantage_ema_decay: 0.9
  advantage_clip: null
  ratio_clip: 0.2
  policy_weight: 1.0
  shown_answers: 16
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
  root: /tmp/example
  name: run
  dir: null
  tags: []
  mode: auto
  init_from: null
