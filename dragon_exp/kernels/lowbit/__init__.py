"""The layer with quantized activations."""
