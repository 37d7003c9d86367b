"""llama.cpp's files, presented as the config, tokenizer and tensors of the original checkpoint."""
