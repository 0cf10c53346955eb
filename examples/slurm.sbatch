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
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

export SLURM_KILL_BAD_EXIT=1  # when one rank fails, end the others

# The run is named after the job's id, which a requeue keeps, so this command also continues it.
srun python -m dragon_exp model=dragon_100m parallel=hsdp parallel.num_nodes="$SLURM_NNODES" \
    data.seq_len=2048 data.batch_size=64 data.micro_batch_size=1 trainer.max_steps=100000 \
    checkpoint.format=sharded checkpoint.async_write=true "$@" &
step=$!

# Two minutes before the limit SLURM sends USR1 to this shell. srun passes it on, and the ranks save.
out_of_time=false
trap 'out_of_time=true; kill -USR1 "$step"' USR1
wait "$step"
status=$?
if $out_of_time; then  # the signal ended the first wait
    wait "$step"
    status=$?
fi

# The ranks exit with 128 + USR1. But once the first has, SLURM may kill the rest, and srun then
# returns 128 + TERM or 128 + KILL. Before the warning, those two mean a failure.
if [ "$status" -eq $((128 + $(kill -l USR1))) ] || { $out_of_time && [ "$status" -gt 128 ]; }; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
