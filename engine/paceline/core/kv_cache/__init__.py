"""Which blocks of the KV cache each request holds."""
