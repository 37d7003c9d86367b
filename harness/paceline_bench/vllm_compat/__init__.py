"""Everything that reads or writes vLLM's benchmark files and flags."""
