"""Structured output: from what a request asks for, to a grammar and a check of the finished output."""
