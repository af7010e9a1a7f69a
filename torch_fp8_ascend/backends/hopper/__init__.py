"""NVIDIA Hopper, the test track. All that is for this chip alone is in this folder."""

import torch

from torch_fp8_ascend.backends.hopper.target import hopper
from torch_fp8_ascend.backends.target import Target

DEVICE_TYPE, DISPATCH_KEY, CHIPS = "cuda", "CUDA", "Hopper GPUs"


def detect(device: torch.device) -> Target | None:
    properties = torch.cuda.get_device_properties(device)
    return hopper(properties.multi_processor_count) if properties.major == 9 else None
