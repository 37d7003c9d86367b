"""Embeddings and classification: models whose output is one vector for each prompt."""
