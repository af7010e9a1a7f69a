"""The facts of each chip, its compiler's options, and what it can fuse."""

import dataclasses
import functools
import math
from typing import Any

import torch

from torch_fp8_ascend.backends.ascend import cann, costs, tiles_910b, tiles_950
from torch_fp8_ascend.backends.ascend.forms import BufferedTile, UbSumTile
from torch_fp8_ascend.backends.request import FusedWork, Request
from torch_fp8_ascend.backends.target import Target, VectorUnit
from torch_fp8_ascend.kernels.config import GemmConfig, RoutingConfig, RowConfig, Tile
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.sizes import cdiv

# Ascend keeps the temporaries of these in registers. Others, such as sin, pow and random numbers,
# take whole tiles of UB or do not compile. `make ascend-check` compiles each one listed.
REGISTER_OPS = FusedWork.SIMPLE_OPS.union(
    {"erf", "exp", "log", "log1p", "reciprocal", "rsqrt", "sigmoid", "sqrt", "tanh", "truediv"}
)
_MAX_OPS = 96
# Builds of Triton-Ascend differ in these defaults. Some turn double buffering off on a 950. The
# dynamic pipeline between cube and vector cores plans buffers that our budgets do not count.
_OPTIONS = {"multibuffer": True, "enable_dynamic_cv_pipeline": False}
_BUFFERED = {"limit_auto_multi_buffer_buffer": "no-limit"}


class Ascend(Target):
    def refine(self, config: GemmConfig, request: Request, tile_count: int) -> GemmConfig:
        is_portable = config.tile.unpacks and config.multiply == "dot_scaled"
        return dataclasses.replace(config, multiply="fp8") if is_portable else config

    def cost(self, config: GemmConfig, gemm: Gemm, tile_count: int) -> float:
        tile, time = config.tile, super().cost(config, gemm, tile_count)
        if tile.unpacks:
            return time + costs.unpacking_cost(gemm, self.cores)
        if tile.folds:  # the two GEMMs share the four launches that stand by to redo them
            return time + 2 * costs.LAUNCH / gemm.k
        # It wins or loses by L0C's rate to UB, which is only assumed, so `tune` must choose it.
        if isinstance(tile, BufferedTile):
            return math.inf
        if config.multiply != "dot_scaled" or isinstance(tile, UbSumTile):
            return time
        return time * (costs.GATHERED if config.b_k_major else costs.SUMMED_IN_L0C)

    def prologue_pays(self, config: GemmConfig, request: Request) -> bool:
        """A lone row hides behind the loads of the weight. Sixteen may not.

        That is weighed for a layer, which may quantise them twice, and for MX, which costs most.
        """
        gemm, weights = request.gemm, 1 + request.gated
        if config.emulated:  # MX's gathered scales leave no UB to encode in
            return gemm.span != 32
        if request.prologue_rows <= 1 or not (request.is_layer or gemm.span == 32):
            return True
        waves = cdiv(config.tile.count(gemm.m, gemm.n) * config.split_k, self.cores)
        computing = waves * costs.PROLOGUE[gemm.span] / config.split_k
        return weights * gemm.k * (computing - gemm.n / costs.HBM_BYTES) <= costs.LAUNCH

    def admits(self, tile: Tile, work: FusedWork) -> bool:
        # A gather or a transposed access becomes a scalar loop. A byte is ample for a vector.
        used = sum(dtype.itemsize for dtype in work.tiles) + len(work.vectors)
        compiles = work.along_rows and torch.float64 not in work.tiles + work.vectors
        is_light = REGISTER_OPS.issuperset(work.ops) and work.ops.total() <= _MAX_OPS
        return compiles and is_light and used <= tile.epilogue_room

    def builder(self, gemm: Gemm, config: GemmConfig) -> Any:
        from torch_fp8_ascend.backends.ascend import builder  # imports Triton

        kind = builder.AscendUnpackingBuilder if config.tile.unpacks else builder.AscendBuilder
        return kind(gemm, config)

    def experts_builder(self) -> Any:
        from torch_fp8_ascend.backends.ascend.folding import FoldingExpertsBuilder  # imports Triton

        return FoldingExpertsBuilder

    def options(self, config: GemmConfig | RowConfig | RoutingConfig | None) -> dict[str, Any]:
        return {"num_stages": 2, **_options_for(config)}

    def template_options(self, config: GemmConfig | RowConfig, k: int | None) -> dict[str, Any]:
        return super().template_options(config, k) | {"npu_compile_options": _options_for(config)}


def _options_for(config: GemmConfig | RowConfig | RoutingConfig | None) -> dict[str, object]:
    is_buffered = isinstance(config, GemmConfig) and isinstance(config.tile, BufferedTile)
    return known_options(**_OPTIONS, **(_BUFFERED if is_buffered else {}))


@functools.cache
def known_options(**wanted: object) -> dict[str, object]:
    """Triton-Ascend refuses an option that it does not know."""
    from triton.backends import backends

    if "ascend" not in backends:
        return {}
    from triton.backends.ascend.compiler import NPUOptions

    known = {field.name for field in dataclasses.fields(NPUOptions)}
    return {name: value for name, value in wanted.items() if name in known}


def ascend_950(cube_cores: int) -> Ascend:
    vector = VectorUnit(
        programs=2 * cube_cores,
        block=8192,
        longest_row=8192,
        scan_block=2048,
        full_blocks=3,
        lone_row_needs_loop=True,
        slow_where=True,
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
        launch_cost=costs.LAUNCH,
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
        launch_cost=costs.LAUNCH,
    )
