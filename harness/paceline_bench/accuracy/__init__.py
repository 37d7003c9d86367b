"""Tests of whether an engine is right: lm-eval tasks, and fidelity to a float32 reference."""
