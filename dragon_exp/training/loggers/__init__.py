"""Weights & Biases and TensorBoard. Each gets a copy of metrics.jsonl."""
