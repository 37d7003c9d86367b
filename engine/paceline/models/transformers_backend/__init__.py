"""Runs a decoder that has no family of ours on transformers' code, with our attention and linear layers."""
