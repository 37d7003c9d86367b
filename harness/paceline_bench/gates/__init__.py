"""Accuracy gates: files of expected scores, which `bench gate` checks an engine against or records."""
