"""The front end: from text and media to the engine's tokens, and from its tokens back to text."""
