"""Executors: several ways to compute the Dragon layer that `reference.py` defines."""
