"""Kernels that convert into and out of FP8."""
