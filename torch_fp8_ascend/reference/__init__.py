"""The GEMM and the quantiser in plain torch ops: the last path."""
