"""`bench kernels`, which times single kernels, and `bench profile`, which breaks down a traced step."""
