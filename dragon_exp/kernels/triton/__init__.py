"""The Triton kernels of the `fused` executor."""
