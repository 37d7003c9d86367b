"""Model families, one to a file, each holding only its maths. `registry` picks one for a checkpoint."""
