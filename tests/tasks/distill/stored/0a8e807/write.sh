# How this folder was written, in a copy at /tmp/example and with commit 0a8e807 installed. It is a
# record: running it with later code would defeat the tests.
# teacher/ and images/ came from write_teacher(width=8) and blobs(seed, 12, 10) in support.py.
set -eu
python -m dragon_exp -cn distill run.root=whole trainer.stop_at=null run.name=distill
python -m dragon_exp -cn distill run.root=outputs trainer.stop_at=4 run.name=distill
python -m dragon_exp export outputs/distill --out distill.safetensors
# The cache, the locks and the links named `latest` were then removed, and all of whole/ but its rows.
