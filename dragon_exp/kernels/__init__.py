"""Executors of the Dragon layer: several ways to compute the one function in `reference`."""
