"""Answers a suite's `goal`: which setting to deploy, and in a search, which to try next."""
