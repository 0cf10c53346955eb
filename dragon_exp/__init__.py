"""Train Dragon Hatchling models, their baselines and your own."""
