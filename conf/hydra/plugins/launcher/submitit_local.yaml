# submitit on this machine. The keys are those of Hydra's submitit plug-in, which need not be installed.
_target_: hydra_plugins.hydra_submitit_launcher.submitit_launcher.LocalLauncher # only a name: never imported
submitit_folder: ${hydra.sweep.dir}/.submitit/%j
name: ${hydra.job.name}
timeout_min: 60
nodes: 1
tasks_per_node: 1
cpus_per_task: null
gpus_per_node: null
mem_gb: null
stderr_to_stdout: false
