"""Accuracy gates: their files, running one as a suite, and recording one from the reference."""
