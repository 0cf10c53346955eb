"""One optimizer step, for any model, task and layout, and its capture as a CUDA graph."""
