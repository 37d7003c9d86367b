"""Gated DeltaNet: a recurrent state in place of a KV cache."""
