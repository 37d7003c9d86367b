"""Paged attention, and the kernels that write its KV cache."""
