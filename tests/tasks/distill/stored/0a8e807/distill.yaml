defaults: [config, _self_, override task: distill, override logger: none, override callbacks: none]
model: {n_layer: 2, n_embd: 4, n_head: 2, n_neurons: 16}
data: {path: images, image_size: 8, batch_size: 4, crops: 16, val_max_tokens: 16, cache_dir: cache}
task: {teacher: teacher}
optimizer: {lr: 0.01}
schedule: {warmup_steps: 2}
trainer: {max_steps: 8, val_every: 4, log_every: 1, accelerator: cpu}
checkpoint: {keep_last: 1}
