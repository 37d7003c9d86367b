"""Multi-LoRA: shrink each token to its adapter's rank with A, then expand it into the output with B."""
