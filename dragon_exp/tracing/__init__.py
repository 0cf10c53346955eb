"""Run a training step on fake tensors, to count its memory and traffic without a GPU."""
