defaults: [config, _self_, override logger: none, override callbacks: none]
model: {n_layer: 1, n_embd: 4, n_head: 2, n_neurons: 16}
data: {path: data, tokenizer: tokenizer.json, seq_len: 8, batch_size: 4}
optimizer: {lr: 0.01}
schedule: {warmup_steps: 2}
trainer: {max_steps: 8, val_every: 4, log_every: 1, accelerator: cpu}
checkpoint: {keep_last: 1}
run: {name: run}
