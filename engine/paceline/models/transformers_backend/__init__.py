"""Runs a decoder that has no family of ours on transformers' code, with our fused operations swapped in."""
