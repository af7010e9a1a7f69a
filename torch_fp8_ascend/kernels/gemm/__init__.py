"""The GEMM in parts: schedulers, one tile driver, main loops and epilogues."""
