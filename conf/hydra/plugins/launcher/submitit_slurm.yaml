# submitit on SLURM: the keys of submitit_local, and these.
defaults:
  - submitit_local
  - _self_

_target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher # only a name: never imported
signal_delay_s: 120 # how long before its time limit a job is told to save
max_num_timeout: 0 # requeues after a time-out
array_parallelism: 256 # jobs at a time
setup: null # shell commands to run before srun
# Options of sbatch. Any other goes in additional_parameters.
partition: null
qos: null
account: null
comment: null
constraint: null
exclude: null
gres: null
cpus_per_gpu: null
gpus_per_task: null
mem_per_gpu: null
mem_per_cpu: null
additional_parameters: {}
