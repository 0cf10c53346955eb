"""The typed schema, its checks and Hydra composition. Imports no torch."""
