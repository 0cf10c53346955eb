# submitit on SLURM. The keys are those of Hydra's submitit plug-in, which need not be installed.
# This file has no defaults list, since Hydra could then not complete a user's file of the same name.
_target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher # only a name: never imported
submitit_folder: ${hydra.sweep.dir}/.submitit/%j
name: ${hydra.job.name}
timeout_min: 60
nodes: 1
tasks_per_node: 1
cpus_per_task: null
gpus_per_node: null
mem_gb: null
stderr_to_stdout: false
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
