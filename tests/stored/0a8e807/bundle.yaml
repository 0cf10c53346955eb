bundle_format: 1
name: bundle
overrides:
  logger: none
  callbacks: none
  data: {path: text.txt, seq_len: 8, batch_size: 4}
  optimizer.lr: 0.01
  schedule.warmup_steps: 2
  trainer: {max_steps: 8, val_every: 4, log_every: 1, accelerator: cpu}
  checkpoint.keep_last: 1
stages:
  - name: pretrain
    overrides:
      model: {n_layer: 2, n_embd: 4, n_head: 2, n_neurons: 16, dropout: 0.1}
  - name: finetune
    init_from: pretrain
    overrides: [freeze=embeddings]
  - name: thaw
    init_from: finetune
