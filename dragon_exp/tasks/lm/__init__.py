"""`task=lm`: next-token prediction, text generation, and the samples and neurons callbacks."""
