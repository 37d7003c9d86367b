"""Token masks, for structured output, `allowed_token_ids`, `bad_words` and `min_tokens`."""
