# How this folder was written, in a copy at /tmp/example and with commit 0a8e807 installed. It is a
# record: running it with later code would defeat the tests.
set -eu

# Today's rules give other tokens for each file under data/.
python -m dragon_exp -cn tiny run.root=outputs trainer.stop_at=4
python -m dragon_exp -cn tiny run.root=whole

mv whole/run/metrics.jsonl uninterrupted.jsonl
rm -r whole cache outputs/latest outputs/run/.lock
