"""The timing of `tune`, on the accelerator that is present."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton

from torch_fp8_ascend.cli import timing

copies_to_rotate = timing.copies_to_rotate


def accelerator() -> torch.device:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        sys.exit("The benchmarks need an NPU or a GPU.")
    return device


def describe_machine() -> str:
    name = torch.get_device_module(accelerator()).get_device_name()
    return f"{name}, torch {torch.__version__}, Triton {triton.__version__}"


def capture(function: Callable[[Any], object], inputs: Sequence[Any]) -> Any:
    return timing.capture(accelerator(), function, inputs)


def microseconds(graphs: Mapping[str, Any], calls: int) -> dict[str, float]:
    return timing.microseconds(accelerator(), graphs, calls)
