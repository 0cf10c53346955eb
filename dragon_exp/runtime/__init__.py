"""Devices, the optimizer step and generation."""
