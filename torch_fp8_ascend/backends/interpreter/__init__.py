"""Triton's interpreter on the CPU: for checking numbers, not for speed."""

import os
from dataclasses import replace

import torch

from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.backends.target import Target, VectorUnit
from torch_fp8_ascend.kernels.config import Multiply, Tile

DEVICE_TYPE, DISPATCH_KEY, CHIPS = "cpu", "CPU", "the CPU, in Triton's interpreter"

# Each interpreted operation costs far more than the elements in it, so tiles are few and large.
_TILES = (Tile(16, 256, 256, cost=(1.0,)), Tile(128, 128, 256, cost=(1.5,)))


def _tiles(request: Request, multiply: Multiply) -> list[Tile]:
    tiles, step = _TILES[:1] if request.prologue_rows else _TILES, request.gemm.step
    if step and multiply != "dot_scaled":
        return [replace(tile, n=128, k=step) for tile in tiles]
    return [replace(tile, n=128) if request.result_span else tile for tile in tiles]


_VECTOR = VectorUnit(programs=4, block=4096, longest_row=4096, scan_block=4096)
_TARGET = Target("Triton interpreter", 4, _tiles, _VECTOR, mixed_dot=True)


def detect(device: torch.device) -> Target:
    return _TARGET


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def prepare() -> None:
    """Check that Triton is interpreting, and correct its narrow floats."""
    if is_interpreted():
        import triton

        # Triton reads the variable as it defines each function, its own included.
        if not isinstance(triton.language.cdiv, triton.JITFunction):
            from torch_fp8_ascend.backends.interpreter.exact import make_exact

            make_exact()
            return
    raise RuntimeError(
        "'cpu' runs kernels in Triton's interpreter: set TRITON_INTERPRET=1 "
        "before Triton is first imported"
    )
