"""Decides whether two figures really differ: between engines, between two runs, and over time."""
