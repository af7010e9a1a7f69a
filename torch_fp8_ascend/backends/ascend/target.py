"""The facts of each chip, its compiler's options, and what it can fuse."""

import dataclasses
import functools
from typing import Any

import torch

from torch_fp8_ascend.backends.ascend import cann, tiles_910b, tiles_950
from torch_fp8_ascend.backends.request import FusedWork
from torch_fp8_ascend.backends.target import Target, VectorUnit
from torch_fp8_ascend.kernels.config import GemmConfig, RowConfig, Tile

# Ascend keeps the temporaries of these in registers. Others, such as sin, pow and random numbers,
# take whole tiles of UB or do not compile. `make ascend-check` compiles each one listed.
REGISTER_OPS = FusedWork.SIMPLE_OPS.union(
    {"erf", "exp", "log", "log1p", "reciprocal", "rsqrt", "sigmoid", "sqrt", "tanh", "truediv"}
)
_MAX_OPS = 96
# Builds of Triton-Ascend differ in these defaults. Some turn double buffering off on a 950. The
# dynamic pipeline between cube and vector cores plans buffers that our budgets do not count.
_OPTIONS = {"multibuffer": True, "enable_dynamic_cv_pipeline": False}


class Ascend(Target):
    def admits(self, tile: Tile, work: FusedWork) -> bool:
        # A gather or a transposed access becomes a scalar loop. A byte is ample for a vector.
        used = sum(dtype.itemsize for dtype in work.tiles) + len(work.vectors)
        compiles = work.along_rows and torch.float64 not in work.tiles + work.vectors
        is_light = REGISTER_OPS.issuperset(work.ops) and work.ops.total() <= _MAX_OPS
        return compiles and is_light and used <= tile.epilogue_room

    def options(self, config: GemmConfig | RowConfig) -> dict[str, Any]:
        return {"num_stages": 2, **known_options()}

    def template_options(self, config: GemmConfig | RowConfig, k: int | None) -> dict[str, Any]:
        return super().template_options(config, k) | {"npu_compile_options": known_options()}


@functools.cache
def known_options() -> dict[str, object]:
    """Triton-Ascend refuses an option that it does not know."""
    from triton.backends import backends

    if "ascend" not in backends:
        return {}
    from triton.backends.ascend.compiler import NPUOptions

    known = {field.name for field in dataclasses.fields(NPUOptions)}
    return {name: value for name, value in _OPTIONS.items() if name in known}


def ascend_950(cube_cores: int) -> Ascend:
    vector = VectorUnit(
        programs=2 * cube_cores,
        block=8192,
        longest_row=8192,
        scan_block=2048,
        full_blocks=3,
        lone_row_needs_loop=True,
    )
    return Ascend(
        "Ascend 950",
        cube_cores,
        tiles_950.tiles,
        vector,
        # The compiler picks the cube routine from A's type alone, and reads B's bytes as that type.
        mixed_dot=False,
        scaled_dot=True,
        vendor=cann,
        self_check=True,
        largest_split_tile=16 * 128,
    )


def ascend_910b(cube_cores: int) -> Ascend:
    """Its compiler refuses FP8 types."""
    vector = VectorUnit(
        2 * cube_cores, block=2048, longest_row=2048, scan_block=1024, full_blocks=3
    )
    return Ascend(
        "Ascend 910B",
        cube_cores,
        tiles_910b.tiles,
        vector,
        mixed_dot=False,
        fp8="emulated",
        self_check=True,
        largest_split_tile=16 * 128,
    )
