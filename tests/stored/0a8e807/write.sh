# How this folder was written, in a copy at /tmp/example and with commit 0a8e807 installed. It is a
# record: running it with later code would defeat the tests.
set -eu
dragon() { python -m dragon_exp "$@"; }

# Each run is written twice: stopped at step 4, and uninterrupted, of which only the rows are kept.
for root in whole outputs; do
  at="run.root=$root"
  [ $root = outputs ] && stop=trainer.stop_at=4 || stop=trainer.stop_at=null
  dragon -cn tiny $at $stop run.name=callbacks data.val_path=digits.txt trainer.max_steps=12 \
    trainer.val_every=2 callbacks.early_stopping.patience=4 callbacks.early_stopping.min_delta=10 \
    callbacks.samples.tokens=4 callbacks.neurons.every=2 groups.embed.freeze_until=6
  dragon -cn tiny $at $stop run.name=sharded parallel=fsdp checkpoint.format=sharded optimizer=muon
  dragon -m -cn tiny $at $stop run.name=sweep trainer.max_steps=4,8
  dragon -m -cn search $at $stop run.name=search
  dragon bundle bundle.yaml $at finetune:$stop
done

dragon -cn tiny run.root=. run.name=packed model.quant.encoder=ternary model.quant.encoder_v=binary \
  model.quant.decoder=int4 model.quant.activations=int8
dragon export packed --out packed.safetensors
dragon eval packed.safetensors --data text.txt --json > whole/packed-eval.json
dragon generate packed.safetensors --prompt 'the ' --tokens 16 --temperature 0 --json > whole/packed-generate.json

rm -r packed cache outputs/latest
find whole -mindepth 2 ! -type d ! -name metrics.jsonl -delete
find . \( -name .lock -o -name latest \) -delete
find . -type d -empty -delete
