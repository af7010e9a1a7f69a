"""The facts about a chip that the planner and the lowering read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_fp8_ascend.kernels.config import Tile


@dataclass(frozen=True)
class Needs:
    """What a GEMM asks of a tile, apart from its sizes."""

    widen: bool
    promote: bool
    descriptors: bool
    out_bytes: int  # of one output element
    epilogue: bool  # Inductor may fuse more work after it


@dataclass(frozen=True)
class Target:
    name: str
    cores: int
    tiles: Callable[[Needs], Sequence[Tile]]
    mixed_dot: bool  # multiplies e4m3 by e5m2 correctly
    descriptors: bool = False
    # Where the matrix unit sums in less than fp32: the products between moves into fp32.
    promote_every: int | None = None
