"""The timing of `tune`, on the accelerator that is present, with stock and ours side by side."""

import functools
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton

import torch_fp8_ascend as fp8
from torch_fp8_ascend.diagnostics import timing
from torch_fp8_ascend.ops import overrides

copies_to_rotate = timing.copies_to_rotate
_STREAMED_ELEMENTS = 2**27


def accelerator() -> torch.device:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        sys.exit("The benchmarks need an NPU or a GPU.")
    return device


def describe_machine() -> str:
    name = torch.get_device_module(accelerator()).get_device_name()
    return f"{name}, torch {torch.__version__}, Triton {triton.__version__}"


def serve(side: str) -> None:
    """On an NPU, stock is the vendor's kernel, so ours must not hand a call to it."""
    os.environ["TORCH_FP8_ASCEND_BACKEND"] = "triton"
    (fp8.enable if side == "ours" else fp8.disable)(accelerator())


def side() -> str:
    return "ours" if overrides.is_installed(accelerator().type) else "stock"


def capture(function: Callable[[Any], object], inputs: Sequence[Any]) -> Any:
    return timing.capture(accelerator(), function, inputs)


def microseconds(graphs: Mapping[str, Any], calls: int) -> dict[str, float]:
    return timing.microseconds(accelerator(), graphs, calls)


def alone(function: Callable[[Any], object], inputs: Sequence[Any]) -> float:
    return microseconds({"": capture(function, inputs)}, len(inputs))[""]


def peak_bytes(function: Callable[[], object]) -> int:
    backend = torch.get_device_module(accelerator())
    backend.reset_peak_memory_stats()
    before = backend.memory_allocated()
    function()
    return backend.max_memory_allocated() - before


@functools.cache
def elementwise_bytes_per_us() -> float:
    xs = [torch.randn(_STREAMED_ELEMENTS, device=accelerator()).bfloat16() for _ in range(3)]
    return 2 * xs[0].nbytes / alone(torch.neg, xs)


def bandwidth_share(least_bytes: int, us: float) -> float:
    return least_bytes / us / elementwise_bytes_per_us()
