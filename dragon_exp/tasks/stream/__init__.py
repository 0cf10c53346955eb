"""`task=lm_stream`: next-token prediction with state carried from step to step."""
