"""Tensor, expert and pipeline parallelism: one model on several workers, each a process with one device."""
