"""Lets transformers, torchao and vLLM use our kernels."""
