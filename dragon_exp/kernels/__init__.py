"""Faster ways to compute the Dragon layer, the output head and dropout."""
