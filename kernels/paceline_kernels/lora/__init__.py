"""LoRA: shrink each token to its adapter's rank, then expand it into the layer's output."""
