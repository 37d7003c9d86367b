"""paceline's kernels. Each operation has a Triton kernel, and a PyTorch reference that defines it."""
