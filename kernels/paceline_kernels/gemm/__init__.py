"""Dense GEMM and GEMV, with the norm, activation and residual fused in.

Throughout, the input is [M, K], the weight is [N, K], and the output is [M, N]. M counts tokens.
"""
