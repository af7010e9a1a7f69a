"""What each chip can do, and how to tile for it."""

import functools

import torch

from torch_fp8_ascend.targets import ascend, hopper, interpreter
from torch_fp8_ascend.targets.target import Target


@functools.cache
def target_for(device: torch.device) -> Target | None:
    """None for a chip that has no tile table, which keeps its stock kernels."""
    if device.type == "npu":
        return ascend.detect(device)
    if device.type == "cuda":
        return hopper.detect(device)
    return interpreter.TARGET


def require_target(device: torch.device) -> Target:
    """For our own ops, which have no stock kernel to fall back on."""
    if device.type == "cpu":
        interpreter.prepare()
    target = target_for(device)
    if target is None:
        raise NotImplementedError(f"{device} is neither an Ascend 950 nor a Hopper GPU")
    return target
