"""Hopper's tiles. Costs are microseconds per 1,024 of K, measured on an H100."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.kernels.config import GemmConfig, Multiply, Tile
from torch_fp8_ascend.scaling.formats import FP4

# wgmma keeps about 14 bits of an FP8 sum. cuBLAS also moves it into fp32 every 128 products.
PROMOTE_EVERY = 128
# Such an accumulator stops growing once it dwarfs its addends, so a longer K is always promoted.
_LONGEST_FAST_K = 32768


@dataclass(frozen=True)
class HopperTile(Tile):
    num_warps: int = 4
    loop: Literal["portable", "deferred", "halves", "prefetching", "prefetching halves"] = (
        "portable"
    )
    swap: bool = False  # wgmma is 64 rows high, so a shorter tile lets the weights fill it
    tma_load: bool = True
    tma_store: bool = False  # so that the next tile need not wait
    flatten: bool = False  # load the next tile's operands while this one is stored
    tails: tuple["HopperTile", ...] = ()  # what a last, short wave may be cut into


@dataclass(frozen=True)
class HopperConfig(GemmConfig):
    tile: HopperTile
    promote: bool = False
    tail: HopperTile | None = None
    tail_tiles: int = 0  # the most tiles in a last wave that is cut into those
    pdl: bool = True


_tile = HopperTile
_large = functools.partial(_tile, num_warps=8, group_m=16, flatten=True, tma_store=True)
_short = functools.partial(_tile, swap=True, tma_load=False)

_FAST = (
    _short(16, 64, 256, (1.0, 1.6), 5),
    _tile(32, 64, 256, (1.24, 1.85), 4, swap=True),
    _tile(64, 32, 512, (1.05,), 4),
    _tile(64, 64, 256, (1.25,), 6),
    _tile(64, 128, 256, (1.8,), 4),
    _tile(64, 128, 128, (2.3, 3.4), 4),
    _tile(64, 128, 128, (3.1, 4.0, 4.9), 3),
    _large(128, 128, 128, (3.1,), 5, tails=(_tile(128, 64, 256, (2.1,), 4),)),
    _large(
        *(128, 256, 128, (5.5,), 3),
        tails=(_tile(128, 128, 128, (2.9,), 5), _tile(128, 64, 256, (2.3,), 4)),
    ),
)

# Promotion needs a second accumulator and stalls the matrix unit while it adds. Smaller tiles
# keep both in registers, and two programs on a core fill each other's stalls.
_deferred = functools.partial(_tile, group_m=16, loop="deferred")
_PROMOTING = (
    _deferred(16, 64, 256, (1.05, 1.7), 5, swap=True, tma_load=False),
    _deferred(32, 64, 256, (1.4, 2.05), 4, swap=True, tma_load=False),
    _deferred(64, 64, 256, (1.65,), 6, tma_load=False),
    _deferred(64, 64, 128, (1.7, 2.6), 6),
    _deferred(64, 128, 256, (2.2,), 4),
    _deferred(64, 128, 128, (2.5, 3.9), 4),
    _deferred(64, 128, 128, (3.2, 4.4, 5.8), 3),
    _deferred(128, 128, 256, (3.75,), 3, num_warps=8),
    _tile(128, 128, 128, (6.0, 7.0), 3, loop="halves", tma_store=True),
)

# For scales that change along K. A step is one block, and scaling it is also its promotion.
_BLOCKS = (
    _tile(16, 64, 128, (2.1, 2.7), 5, swap=True),
    _tile(64, 64, 128, (2.3, 3.3), 6),
    _tile(64, 128, 128, (2.9, 4.6), 4, group_m=16),
    _tile(128, 128, 128, (5.9, 7.2), 3, loop="halves"),
)
# A column of scales that lie along K is a gather, which is slow to take through shared memory.
_GATHERED_BLOCKS = (
    *_BLOCKS[:2],
    replace(_BLOCKS[2], loop="prefetching"),
    replace(_BLOCKS[3], loop="prefetching halves", tma_store=True),
)
_OTHER_BLOCKS = (_tile(16, 64, 128, (1.0, 1.5), 4, swap=True), _tile(64, 128, 128, (4.0, 6.5), 4))

# Unaligned or transposed operands pass through registers and need shared memory to spare.
_IRREGULAR = (_tile(64, 64, 128, (1.0, 2.0), 3, tma_load=False),)

# For bf16 by FP8. Swapped, the weights are upcast in registers on their way into the matrix unit.
_UPCASTING = (
    _tile(16, 64, 256, (1.0, 1.8), 4, swap=True),
    _tile(64, 128, 128, (4.0,), 4, num_warps=8, swap=True),
    _tile(128, 128, 64, (6.0,), 4, num_warps=8, swap=True),
)
# Emulating FP8 keeps the integer units busy, so more programs share a core.
_EMULATING = (_tile(16, 64, 256, (1.0, 1.5, 2.1), 3, swap=True), *_UPCASTING[1:])

# For a GEMM that quantises A itself. Long steps hide the cost of passing A through registers,
# but with more than one row, the blocks that it loads in fp32 would not fit in shared memory.
_ONE_ROW_PROLOGUE = (_short(16, 64, 512, (1.0,), 4), _short(16, 128, 256, (1.4,), 4, num_warps=8))
_PROLOGUE = (_short(16, 64, 128, (1.0, 1.5), 3),)

# For a gated or quantising GEMM, whose loops are the portable ones. These costs are not measured.
_LAYER = (
    _tile(16, 128, 128, (2.0, 3.0), 3, tma_load=False),
    _tile(64, 128, 128, (5.0,), 3, num_warps=8, tma_load=False),
)


def promotes(request: Request, multiply: Multiply) -> bool:
    gemm = request.gemm
    may_be_imprecise = gemm.fast_accum and gemm.k <= _LONGEST_FAST_K
    return multiply == "fp8" and not (may_be_imprecise or gemm.span)


def tiles(request: Request, multiply: Multiply) -> tuple[HopperTile, ...]:
    gemm, memory = request.gemm, request.memory
    suits_tma = memory.a_k_major and memory.b_k_major and memory.aligned
    suits_tma = suits_tma and request.cut != "k" and gemm.a.dtype != FP4
    if multiply == "dot_scaled":
        return _IRREGULAR
    if request.is_layer:
        return tuple(replace(x, k=gemm.step or x.k) for x in _LAYER)
    if request.prologue_rows:
        is_long = request.prologue_rows == 1 and suits_tma and not gemm.span
        return _ONE_ROW_PROLOGUE if is_long else _PROLOGUE
    if gemm.step:
        # Where a group's scales end is known only on the device, so none is loaded ahead.
        native = _GATHERED_BLOCKS if memory.scales_k_major and not gemm.groups else _BLOCKS
        table = native if gemm.span == 128 and multiply == "fp8" else _OTHER_BLOCKS
        return tuple(replace(x, k=gemm.step) for x in (table if suits_tma else _IRREGULAR))
    if not suits_tma:
        return _IRREGULAR
    if multiply != "fp8":
        return _EMULATING if multiply == "emulated" else _UPCASTING
    return _PROMOTING if promotes(request, multiply) else _FAST
