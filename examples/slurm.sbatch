#!/bin/bash
# Two nodes of eight GPUs, for as many allocations as the run needs:
#   sbatch examples/slurm.sbatch data.path=corpus/
# Submit it from a folder that every node sees, with the environment activated. Arguments after
# the script's name are overrides. For a large corpus, run `prepare` first.
#SBATCH --job-name=dragon
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The run is named after the job's id, which a requeue keeps, so this command also continues it.
srun python -m dragon_exp model=dragon_100m parallel=hsdp parallel.num_nodes="$SLURM_NNODES" \
    data.seq_len=2048 data.batch_size=64 data.micro_batch_size=1 trainer.max_steps=100000 \
    checkpoint.format=sharded checkpoint.async_write=true "$@"
status=$?

# Two minutes before the limit SLURM sends USR1. The ranks save, and exit with 128 + that signal.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
