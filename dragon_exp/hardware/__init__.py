"""Devices: what a machine has, its memory, and CUDA graphs."""
