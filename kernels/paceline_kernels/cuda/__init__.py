"""Kernels in CUDA C++, compiled at run time. Each has a Triton kernel that takes its place elsewhere."""
