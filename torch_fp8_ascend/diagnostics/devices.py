"""Finds the device that a command should use."""

import importlib.util
import os

import torch

from torch_fp8_ascend import backends, switch


class CommandError(Exception):
    """Ends a command with its message, and no traceback."""


def expected_device_type() -> str:
    """Opens nothing, so an NPU that is installed but broken is still the one chosen."""
    has_npu = importlib.util.find_spec("torch_npu") is not None
    return "npu" if has_npu else "cuda" if torch.cuda.is_available() else "cpu"


def open_device(device_type: str | None) -> torch.device:
    """Enables the given kind of device, or else the first that is present."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device_type = device_type or (accelerator.type if accelerator else "cpu")
    if device_type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"
    try:
        switch.enable(device_type)
        device = torch.empty(0, device=device_type).device
        backends.require_target(device)
    except (RuntimeError, AssertionError) as error:  # torch asserts when it has no CUDA
        raise CommandError(f"Cannot use {device_type}: {error}") from error
    return device
