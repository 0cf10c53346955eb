# A Bayesian search that W&B's server steers. It needs a W&B account.
#   wandb sweep --project dragon_exp "$(python -m dragon_exp --sweeps-dir)/wandb_agent.yaml"
#   wandb agent --forward-signals ENTITY/dragon_exp/SWEEP_ID
program: dragon_exp
method: bayes
run_cap: 20
metric:
  name: val/loss
  goal: minimize
parameters:
  optimizer:
    values: [adamw, muon]
  optimizer.lr:
    distribution: log_uniform_values
    min: 0.0001
    max: 0.1
  optimizer.weight_decay:
    distribution: uniform
    min: 0.0
    max: 0.2
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - ${args_no_hyphens}
