"""A folder for each kind of chip. It gives its DEVICE_TYPE, and `detect(device)` gives a Target."""

import functools
import importlib
import pkgutil
from types import ModuleType

import torch

from torch_fp8_ascend.backends.target import Target


@functools.cache
def by_device_type() -> dict[str, ModuleType]:
    names = (x.name for x in pkgutil.iter_modules(__path__, f"{__name__}.") if x.ispkg)
    return {module.DEVICE_TYPE: module for module in map(importlib.import_module, names)}


@functools.cache
def target_for(device: torch.device) -> Target | None:
    """None for a chip that has no tile table, which keeps its stock kernels."""
    return by_device_type()[device.type].detect(device)


def require_target(device: torch.device) -> Target:
    """For our own ops, which have no stock kernel to fall back on."""
    if device.type == "cpu":
        by_device_type()["cpu"].prepare()
    if device.type not in by_device_type() or (target := target_for(device)) is None:
        chips = "; ".join(backend.CHIPS for backend in by_device_type().values())
        raise NotImplementedError(f"{device} is none of the chips that are served: {chips}")
    return target
