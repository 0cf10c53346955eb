"""`task=lm`: next-token prediction, generating and scoring text, and the callbacks that do so."""
