"""Quantised weights: one file for each checkpoint format, and quantisation while loading."""
