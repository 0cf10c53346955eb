"""Corpora, tokenizers and step-addressed batches."""
