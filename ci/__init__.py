"""Checks and tools for developers; nothing here is installed."""
