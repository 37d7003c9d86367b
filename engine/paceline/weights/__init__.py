"""Reading a model: its files, its config, its tensors in any quantisation format, and its LoRA adapters."""
