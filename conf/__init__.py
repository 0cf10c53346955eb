"""The Hydra config groups, installed as `dragon_exp.conf`."""
