"""Attention layers, one module for each kind of KV cache."""
