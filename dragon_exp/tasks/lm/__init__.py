"""`task=lm`: next-token prediction, with its samples and its view of the neurons."""
