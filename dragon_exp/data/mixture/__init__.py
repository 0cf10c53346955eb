"""Several sources of text, mixed by weight."""
