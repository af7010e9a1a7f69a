"""Hopper's tiles. Costs are microseconds per 1,024 of K, measured on an H100 or an H200."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

import torch

from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.backends.splitting import Splitting
from torch_fp8_ascend.kernels.config import GemmConfig, Multiply, Tile, UnpackedTile
from torch_fp8_ascend.scaling.formats import FP4
from torch_fp8_ascend.scaling.recipes import Recipe

# wgmma keeps about 14 bits of an FP8 sum. cuBLAS also moves it into fp32 every 128 products.
PROMOTE_EVERY = 128
# Such an accumulator stops growing once it dwarfs its addends, so a longer K is always promoted.
LONGEST_FAST_K = 32768

Loop = Literal["portable", "deferred", "halves", "prefetching halves", "diagonal", "folding"]


@dataclass(frozen=True)
class HopperTile(Tile):
    num_warps: int = 4
    loop: Loop = "portable"
    swap: bool = False  # wgmma is 64 rows high, so a shorter tile lets the weights fill it
    tma_load: bool = True
    tma_store: bool = False  # so that the next tile need not wait
    flatten: bool = False  # load the next tile's operands while this one is stored
    tails: tuple["HopperTile", ...] = ()  # what a last, short wave may be cut into
    ahead: int = 0  # the bytes of each weight row that it asks L2 for, before the last kernel ends
    splitting: Splitting | None = None  # with none, the planner decides


@dataclass(frozen=True, kw_only=True)
class HopperUnpackedTile(UnpackedTile, HopperTile):
    pass


class UnpackedInputTile(HopperUnpackedTile):
    """A is small, and unpacking it in the loop would take a trip through shared memory a step."""

    sides = "a"
    suffix = ", input unpacked"


class TransposingTile(HopperTile):
    """A launch before it lays A's scales along M, so that no step has to gather them."""

    eager_only = True
    suffix = ", scales transposed"


@dataclass(frozen=True)
class HopperConfig(GemmConfig):
    tile: HopperTile
    promote: bool = False
    tail: HopperTile | None = None
    tail_tiles: int = 0  # the most tiles in a last wave that is cut into those
    pdl: bool = True
    launches_next: bool = False  # the next kernel starts beside this one, and waits there


_tile = HopperTile
_large = functools.partial(_tile, num_warps=8, group_m=16, flatten=True, tma_store=True)
_short = functools.partial(_tile, swap=True, tma_load=False)
# One program of a plain loop takes all the bytes that its core can. A loop that scales needs two.
_PLAIN_SPLIT, _BLOCK_SPLIT = Splitting(1, 2048, fewest=3), Splitting(2, 2048, fewest=3)

_FAST = (
    _short(16, 64, 256, (1.0, 1.6), 5, ahead=512, splitting=_PLAIN_SPLIT),
    _short(16, 128, 256, (1.65, 2.55), 3),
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
_short_deferred = functools.partial(_deferred, swap=True, tma_load=False)
_PROMOTING = (
    _short_deferred(16, 64, 256, (1.05, 1.7), 5, ahead=512, splitting=_PLAIN_SPLIT),
    _short_deferred(16, 128, 256, (1.75, 2.7), 3),
    _short_deferred(32, 64, 256, (1.5, 2.05), 4),
    _deferred(64, 64, 256, (1.65,), 6, tma_load=False, splitting=Splitting(1, 2048)),
    _deferred(64, 64, 128, (1.7, 2.6), 6),
    _deferred(64, 128, 256, (2.2,), 4),
    _deferred(64, 128, 128, (2.5, 3.9), 4),
    _deferred(64, 128, 128, (3.2, 4.4, 5.8), 3),
    _deferred(128, 128, 256, (3.75,), 3, num_warps=8, tails=(_tile(128, 64, 256, (2.6,), 4),)),
    _tile(128, 128, 128, (6.0, 7.0), 3, loop="halves", tma_store=True),
)

# For blocks of 128. Scaling a block's product is also its promotion.
_split = functools.partial(_short_deferred, splitting=_BLOCK_SPLIT)
_BLOCKS = (
    _split(16, 64, 256, (1.4, 1.8), 4, ahead=512),
    _split(16, 128, 128, (2.3, 3.3), 5, ahead=512),
    _split(32, 64, 256, (1.9, 2.7), 4),
    _deferred(64, 64, 128, (2.0, 3.0), 6, splitting=replace(_BLOCK_SPLIT, shortest=1024)),
    _deferred(64, 128, 128, (2.8, 4.5), 4),
    _tile(16, 64, 128, (2.4, 3.0), 5, swap=True),  # a tuning file may name it
)
# Where a core gets one tile, that may have all of its shared memory.
_LONE_BLOCKS = (
    _deferred(64, 64, 256, (1.9,), 6, tma_load=False, splitting=Splitting(1, 1024)),
    _deferred(64, 128, 256, (2.5,), 4),
)
# Experts have tiles enough for a third program on each core, which is worth a stage.
_THREE_A_CORE = {_BLOCKS[1]: replace(_BLOCKS[1], cost=(2.3, 3.3, 4.6), num_stages=4)}
_HALVES = _tile(128, 128, 128, (5.9, 7.2), 3, group_m=16, loop="halves")
# A column of scales that lie along K is a gather, which is slow to take through shared memory.
_GATHERING_HALVES = replace(_HALVES, cost=(6.3, 7.9), loop="prefetching halves", tma_store=True)
_TRANSPOSING_HALVES = TransposingTile(**vars(_HALVES))

# For MX. Only the first keeps up with memory.
_mx = functools.partial(
    _tile, group_m=16, tma_load=False, splitting=Splitting(2, 512), codes_in_fours=True
)
_MX_DIAGONAL = (
    _mx(4, 64, 256, (1.6, 2.4), 4, loop="diagonal", splitting=_BLOCK_SPLIT),
    _mx(16, 64, 128, (4.2, 7.5), 4, loop="diagonal"),
    _mx(16, 128, 128, (7.0, 11.5), 4, loop="diagonal"),
    _mx(32, 64, 128, (6.5, 11.3), 4, loop="diagonal"),
)
_MX_FOLDING = (
    _mx(16, 64, 256, (5.0, 8.0, 11.5), 3, loop="folding", splitting=Splitting(3, 512)),
    _mx(32, 128, 128, (12.5, 19.0), 3, loop="folding"),
    _mx(64, 128, 128, (13.5, 20.7), 3, loop="folding"),
    _mx(64, 128, 128, (13.0,), 4, num_warps=8, loop="folding", splitting=Splitting(1, 512)),
)
_MX_REDO = _tile(64, 128, 32, (1.0,))
_MX_UNPACKED = tuple(
    HopperUnpackedTile(**vars(x), exact=_MX_REDO, pass_rows=32)
    for x in (_large(128, 128, 64, (7.5,), 5), _large(128, 256, 64, (11.3,), 3))
)
_MX_UNPACKED_INPUT = tuple(
    UnpackedInputTile(**vars(x), exact=_MX_REDO, pass_rows=8)
    for x in (
        _mx(64, 128, 128, (10.0, 15.0), 3, loop="folding"),
        _mx(128, 128, 128, (12.5,), 3, num_warps=8, loop="folding", splitting=Splitting(1, 512)),
    )
)
_MX_PORTABLE = (_tile(16, 64, 32, (14.0, 21.0), 4, swap=True), _tile(64, 128, 32, (22.0, 36.0), 4))

# For FP4, and for block scales beside an upcast operand or a static scale.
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

# A gated or quantising GEMM may hold two accumulators, so it gets no larger tile than these.
# They serve where no tile above can, and their costs are not measured.
_LAYER = (
    _short(16, 128, 128, (2.0, 3.0), 3),
    _tile(64, 128, 128, (5.0,), 3, num_warps=8, tma_load=False),
)


def promotes(request: Request, multiply: Multiply) -> bool:
    gemm = request.gemm
    may_be_imprecise = gemm.fast_accum and gemm.k <= LONGEST_FAST_K
    return multiply == "fp8" and not (may_be_imprecise or gemm.span)


def tiles(request: Request, multiply: Multiply) -> tuple[HopperTile, ...]:
    found = _tiles(request, multiply)
    if not request.is_layer or multiply == "dot_scaled":
        return found
    # A template's second weight has no descriptor. An expert's is part of its first.
    found = tuple(x for x in found if request.of_experts or not x.tma_load)
    found = tuple(x for x in found if x.area <= _LAYER[-1].area and request.covers_spans(x.n))
    if request.of_experts:
        found = tuple(_THREE_A_CORE.get(x, x) for x in found)
    return found or _in_steps(_LAYER, request)


def _tiles(request: Request, multiply: Multiply) -> tuple[HopperTile, ...]:
    gemm, memory = request.gemm, request.memory
    suits_tma = memory.a_k_major and memory.b_k_major and memory.aligned
    suits_tma = suits_tma and request.cut != "k" and gemm.a.dtype != FP4
    if multiply == "dot_scaled":
        return _IRREGULAR
    if request.prologue_rows:
        is_long = request.prologue_rows == 1 and suits_tma and not gemm.span
        return _ONE_ROW_PROLOGUE if is_long else _in_steps(_PROLOGUE, request)
    if not suits_tma:
        return _in_steps(_IRREGULAR, request)
    both_have_blocks = multiply == "fp8" and gemm.a.recipe.span  # an expert's static input has none
    if gemm.span == 128 and both_have_blocks:
        may_be_lone = gemm.m > 32 and not (request.is_layer or gemm.groups)
        return *_BLOCKS, *_LONE_BLOCKS * may_be_lone, *_halves(request)
    is_bf16_by_fp8 = multiply == "upcast" and gemm.a.dtype == torch.bfloat16
    if gemm.span == 32 and (both_have_blocks or is_bf16_by_fp8):
        return _mx_tiles(request, diagonal=not is_bf16_by_fp8)
    if gemm.step:
        return _in_steps(_OTHER_BLOCKS, request)
    if multiply != "fp8":
        return _EMULATING if multiply == "emulated" else _UPCASTING
    if not promotes(request, multiply):
        return _FAST
    return tuple(_in_groups(x, gemm.k) for x in _PROMOTING) if gemm.groups else _PROMOTING


def _in_groups(tile: HopperTile, k: int) -> HopperTile:
    """A program that finds its group holds more registers, and so shares a core less well."""
    if tile.cost[2:]:  # a third has to wait for the first two
        return replace(tile, cost=(*tile.cost[:2], sum(tile.cost[:2])))
    if tile.num_warps == 8 and k >= 4096:  # it has its core to itself, and seldom stores
        return replace(tile, cost=(3.45,))
    return tile


def _in_steps(table: tuple[HopperTile, ...], request: Request) -> tuple[HopperTile, ...]:
    """A step of a portable loop is one block."""
    return tuple(replace(x, k=request.gemm.step or x.k) for x in table)


def _halves(request: Request) -> tuple[HopperTile, ...]:
    if not request.memory.scales_k_major:
        return (_HALVES,)
    transposes = request.gemm.a.recipe is Recipe.BLOCK_1X128 and not request.gemm.groups
    return _GATHERING_HALVES, *[_TRANSPOSING_HALVES] * transposes


def _mx_tiles(request: Request, diagonal: bool) -> tuple[HopperTile, ...]:
    gemm, in_fours = request.gemm, request.memory.scales_in_fours
    unpacked = [replace(x, codes_in_fours=in_fours) for x in _MX_UNPACKED if request.may_unpack]
    # A group's swizzled scales start afresh, where a row's own number does not lead.
    if not in_fours or (gemm.groups and "swizzled" in (gemm.a.grid.layout, gemm.b.grid.layout)):
        return *unpacked, *_MX_PORTABLE
    fast = (*_MX_DIAGONAL, *_MX_FOLDING[1:]) if diagonal else _MX_FOLDING
    unpacked += _MX_UNPACKED_INPUT * (diagonal and request.may_unpack_input)
    return *fast, *unpacked, *_MX_PORTABLE
