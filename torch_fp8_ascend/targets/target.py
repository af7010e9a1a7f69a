"""The facts about a chip that the planner and the lowering read."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch_fp8_ascend.kernels.config import Tile

DECODE_ROWS = 16


@dataclass(frozen=True)
class Needs:
    """What a GEMM asks of a tile, apart from its sizes."""

    widen: bool
    promote: bool
    descriptors: bool
    out_bytes: int  # of one output element
    epilogue: bool  # Inductor may fuse more work after it
    prologue_rows: int = 0  # the rows of A that it computes for itself: 1 or DECODE_ROWS
    span: int = 0  # the stretch of K under one scale, if scales change along K
    scales_k_contiguous: bool = False
    b_is_1x128: bool = False
    dot_scaled: bool = False
    k_parts: int = 1
    as_bytes: bool = False

    @property
    def step(self) -> int | None:
        """The K of a tile, where the recipe fixes it. NVFP4 scales four blocks at a time."""
        return None if self.dot_scaled else {0: None, 16: 64}.get(self.span, self.span)


@dataclass(frozen=True)
class VectorUnit:
    """Sizes for the kernels that have no matrix product."""

    programs: int
    block: int  # the elements that a program handles at a time
    longest_row: int  # that it can hold whole
    scan_block: int  # the elements at a time for an amax inside a GEMM
    # Where each block that a kernel holds takes buffer space: how many of full size fit.
    full_blocks: int | None = None
    divide_by_fma: bool = False  # it has no divider
    # In a GEMM, its compiler crashes on the amax of one row unless that takes two steps or more.
    lone_row_needs_loop: bool = False


@dataclass(frozen=True, eq=False)
class Target:
    name: str
    cores: int
    tiles: Callable[[Needs], Sequence[Tile]]
    vector: VectorUnit
    mixed_dot: bool  # multiplies e4m3 by e5m2 correctly
    scaled_dot: bool = False  # MX goes to tl.dot_scaled where it can
    # The most that kernels may do with an FP8 type: multiply it, cast it, or not even name it.
    fp8: Literal["dot", "cast", "bytes"] = "dot"
    vendor_gemm: bool = False
    self_check: bool = False  # its compiler is known to go wrong with no error
    descriptors: bool = False
    overlaps_launches: bool = False
    cache_bytes: float = math.inf  # of L2, where tiles are known to suffer past it
    largest_split_tile: float = math.inf  # in elements, where all its parts are held to be added
    # Where the matrix unit sums in less than fp32: the products between moves into fp32.
    promote_every: int | None = None
    # K, times the operations on each element, up to which every program of a decode GEMM
    # quantises A for itself. Past that, a kernel of its own does it once.
    inline_quantize_limit: float = math.inf
