"""Portable Triton kernels, which are the ones that Ascend runs. Nothing here picks a chip."""
