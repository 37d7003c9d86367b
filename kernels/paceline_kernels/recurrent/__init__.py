"""Layers with a recurrent state in place of a KV cache: Gated DeltaNet, Mamba-2 and short convolutions."""
