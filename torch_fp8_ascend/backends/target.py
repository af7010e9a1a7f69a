"""A chip: the facts that the planner reads, and the methods that a chip may override."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

from torch_fp8_ascend.backends.request import FusedWork, Request
from torch_fp8_ascend.kernels.config import GemmConfig, Multiply, RoutingConfig, RowConfig, Tile
from torch_fp8_ascend.kernels.launch import Launch, Replay
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.inputs import Inputs
from torch_fp8_ascend.scaling.sizes import cdiv, round_up

# What is known of a divisor: it comes from the dividend's amax; many elements share it; it is
# 1 or more; or nothing.
Divisor = Literal["amax", "scale", "large", "any"]


@dataclass(frozen=True)
class VectorUnit:
    """Sizes for the kernels that have no matrix product."""

    programs: int
    block: int  # the elements that a program handles at a time
    longest_row: int  # that it can hold whole
    scan_block: int  # the elements at a time for an amax inside a GEMM
    # Where each block that a kernel holds takes buffer space: how many of full size fit.
    full_blocks: int | None = None
    longest_step: int = 2**14  # of a loop along a row, which holds its partial maxima too
    # In a GEMM, its compiler crashes on the amax of one row unless that takes two steps or more.
    lone_row_needs_loop: bool = False
    slow_where: bool = False  # a `where` before a broadcast is repeated for each element


class Vendor(Protocol):
    """The chip maker's own GEMM."""

    def supports(self, request: Request) -> bool: ...

    def is_default(self, request: Request) -> bool: ...

    def run(self, gemm: Gemm, inputs: Inputs) -> tuple[torch.Tensor, list[Launch]]:
        """The result, and any launches that are still to fill it. Those can be replayed."""


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    cores: int
    tiles: Callable[[Request, Multiply], Sequence[Tile]]
    vector: VectorUnit
    mixed_dot: bool  # multiplies e4m3 by e5m2 correctly
    scaled_dot: bool = False  # MX goes to tl.dot_scaled where it can
    # The most that kernels may do with an FP8 type: multiply it, cast it, or not even name it.
    fp8: Literal["dot", "cast", "emulated"] = "dot"
    vendor: Vendor | None = None
    self_check: bool = False  # its compiler is known to go wrong with no error
    guards_alignment: bool = False  # aligned operands load faster, so a graph guards on that
    largest_split_tile: float = math.inf  # in elements, where split-K holds all partial results
    # K, times the operations on each element, up to which every program of a decode GEMM
    # quantises A for itself. Past that, a kernel of its own does it once.
    inline_quantize_limit: float = math.inf
    fp32_tile: tuple[int, int, int] = (128, 128, 128)  # of a GEMM that dequantises its weight
    grouped_templates: bool = True
    activates_apart: bool = False  # its builder of experts also has `ungated`
    launch_cost: float = math.inf  # in the unit of `cost` times K, for weighing what fusion saves

    def refine(self, config: GemmConfig, request: Request, tile_count: int) -> GemmConfig:
        """Adds the chip's own choices to the planner's."""
        return config

    def cost(self, config: GemmConfig, gemm: Gemm, tile_count: int) -> float:
        """The relative time that the busiest core takes."""
        tile = config.tile
        if tile.balanced and tile_count < self.cores:  # narrower tiles load fewer bytes
            across = min(self.cores, tile.most_programs(gemm.m, gemm.n)) // cdiv(gemm.m, tile.m)
            width = round_up(cdiv(gemm.n, across), 16)
            return tile.cost[0] * (tile.m + width) / (tile.m + tile.n)
        return tile.time(tile_count, self.cores)

    def time(self, config: GemmConfig, gemm: Gemm, tile_count: int) -> float:
        """Of the whole GEMM, in the unit of `launch_cost`."""
        return self.cost(config, gemm, tile_count * config.split_k) * gemm.k / config.split_k

    def prologue_pays(self, config: GemmConfig, request: Request) -> bool:
        """Whether computing A again for each tile takes less time than a launch for it would."""
        return True

    def admits(self, tile: Tile, work: FusedWork) -> bool:
        """Whether this work may be fused after the tile."""
        return True

    def builder(self, gemm: Gemm, config: GemmConfig) -> Any:
        from torch_fp8_ascend.kernels.gemm.builder import GemmBuilder  # imports Triton

        return GemmBuilder(gemm, config)

    def experts_builder(self) -> Any:
        from torch_fp8_ascend.kernels.experts.builder import ExpertsBuilder  # imports Triton

        return ExpertsBuilder

    def division(self, divisor: Divisor) -> Any:
        """A Triton function for x / y."""
        from torch_fp8_ascend.kernels.quantize.formula import divide

        return divide

    def options(self, config: GemmConfig | RowConfig | RoutingConfig | None) -> dict[str, Any]:
        """For the chip's compiler, at an eager launch."""
        return {}

    def template_options(self, config: GemmConfig | RowConfig, k: int | None) -> dict[str, Any]:
        """The stages and warps of a template, and any entries for Inductor's `triton_meta`."""
        return {"num_stages": 2, "num_warps": 4}

    def template_entry(self, config: GemmConfig | RowConfig) -> Any:
        """A Triton function that a template calls before it touches memory, if any."""
        return None

    def allocator(self, buffer: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
        """It makes another such buffer, on the device of the tensor that it is given."""
        shape, dtype = tuple(buffer.shape), buffer.dtype  # a torch.Size is slower to parse
        return lambda like: like.new_empty(shape, dtype=dtype)

    def replay(self, launch: Launch, sources: Mapping[str, int]) -> Callable[..., None]:
        return Replay(launch, sources)
