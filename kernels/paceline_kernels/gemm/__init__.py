"""Dense matrix multiplication, with the norm, activation and residual fused in."""
