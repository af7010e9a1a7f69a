"""Hides CUDA from torch_npu, which refuses to load beside PyPI's usual CUDA build of torch."""

import sys

core = sys.modules["torch._C"]
stock = core._get_accelerator


def get_accelerator(*args, **kwargs):
    device = stock(*args, **kwargs)
    return type(device)("cpu") if device.type == "cuda" else device


core._get_accelerator = get_accelerator
