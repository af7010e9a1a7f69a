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
from torch_fp8_ascend.runtime.environment import source_digest

copies_to_rotate = timing.copies_to_rotate
OURS = ("default", "alone")
_STREAMED_ELEMENTS = 2**27
_graphs: list[Any] = []  # they keep their pool alive


def accelerator() -> torch.device:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        sys.exit("The benchmarks need an NPU or a GPU.")
    return device


def describe_machine() -> str:
    name = torch.get_device_module(accelerator()).get_device_name()
    return f"{name}, torch {torch.__version__}, Triton {triton.__version__}"


def stamp() -> tuple[str, str]:
    """What a figure is valid for."""
    return describe_machine(), source_digest()[:12]


def serve(side: str) -> None:
    """Every side but ours is stock PyTorch's."""
    os.environ["TORCH_FP8_ASCEND_BACKEND"] = "triton" if side == "alone" else "auto"
    (fp8.enable if side in OURS else fp8.disable)(accelerator())


def is_ours() -> bool:
    return overrides.is_installed(accelerator().type)


def capture(function: Callable[[Any], object], inputs: Sequence[Any]) -> Any:
    """A job's graphs share their memory, as nothing reads what they write."""
    pool = _graphs[0].pool() if _graphs else None
    _graphs[1:] = [timing.capture(accelerator(), function, inputs, pool)]
    return _graphs[-1]


def forget_graphs() -> None:
    _graphs.clear()


def microseconds(graphs: Mapping[str, Any], calls: int) -> dict[str, float]:
    return timing.microseconds(accelerator(), graphs, calls)


def peak_bytes(function: Callable[[], object]) -> int:
    backend = torch.get_device_module(accelerator())
    backend.reset_peak_memory_stats()
    before = backend.memory_allocated()
    function()
    return backend.max_memory_allocated() - before


@functools.cache
def elementwise_bytes_per_us() -> float:
    xs = [torch.randn(_STREAMED_ELEMENTS, device=accelerator()).bfloat16() for _ in range(3)]
    return 2 * xs[0].nbytes / microseconds({"": capture(torch.neg, xs)}, len(xs))[""]


def bandwidth_share(least_bytes: int, us: float) -> float:
    return least_bytes / us / elementwise_bytes_per_us()
