"""`model.quant`: quantized weights, packed exports and compressed state."""
