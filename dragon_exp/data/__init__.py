"""Corpora, tokenizers, and batches that are found directly from the step number."""
