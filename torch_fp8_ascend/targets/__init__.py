"""What each chip can do, and how to tile for it."""

import functools

import torch

from torch_fp8_ascend.targets import ascend, ascend_910b, hopper, interpreter
from torch_fp8_ascend.targets.target import Target

# In torch_npu's numbering.
_SOC_910B, _SOC_910C, _FIRST_SOC_950 = range(220, 240), range(250, 260), 260


@functools.cache
def target_for(device: torch.device) -> Target | None:
    """None for a chip that has no tile table, which keeps its stock kernels."""
    if device.type == "npu":
        return _detect_npu(device)
    if device.type == "cuda":
        return hopper.detect(device)
    return interpreter.TARGET


def require_target(device: torch.device) -> Target:
    """For our own ops, which have no stock kernel to fall back on."""
    if device.type == "cpu":
        interpreter.prepare()
    target = target_for(device)
    if target is None:
        raise NotImplementedError(f"{device} is not an Ascend 950, 910B or 910C, or a Hopper GPU")
    return target


def _detect_npu(device: torch.device) -> Target | None:
    import torch_npu

    soc = torch_npu._C._npu_get_soc_version()
    if soc < _FIRST_SOC_950 and soc not in _SOC_910B and soc not in _SOC_910C:
        return None
    build = ascend.ascend_950 if soc >= _FIRST_SOC_950 else ascend_910b.ascend_910b
    return build(torch_npu.npu.get_device_properties(device).cube_core_num)
