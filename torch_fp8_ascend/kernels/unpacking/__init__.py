"""A GEMM whose operands are first unpacked into 16 bits."""
