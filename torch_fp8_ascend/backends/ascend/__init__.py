"""Huawei's Ascend 950, and the 910B and 910C, which have no FP8 unit."""

import torch

from torch_fp8_ascend.backends.ascend.target import ascend_910b, ascend_950
from torch_fp8_ascend.backends.target import Target

DEVICE_TYPE, DISPATCH_KEY, CHIPS = "npu", "PrivateUse1", "Ascend 950, 910B and 910C"

# In torch_npu's numbering.
_BY_SOC_VERSION = {
    range(220, 240): ascend_910b,
    range(250, 260): ascend_910b,
    range(260, 261): ascend_950,
}


def detect(device: torch.device) -> Target | None:
    import torch_npu

    soc = torch_npu._C._npu_get_soc_version()
    for versions, target in _BY_SOC_VERSION.items():
        if soc in versions:
            return target(torch_npu.npu.get_device_properties(device).cube_core_num)
    return None
