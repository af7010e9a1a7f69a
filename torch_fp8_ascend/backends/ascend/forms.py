"""Tiles that also choose a form of the kernel. A `suffix` is part of the tuning file's format."""

from dataclasses import dataclass

import torch

from torch_fp8_ascend.backends.ascend.costs import wide_cost
from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.kernels.config import Tile
from torch_fp8_ascend.scaling.formats import FP8_DTYPES

_FEWEST_UNPACKED_ROWS = 128
_MOST_SCRATCH_BYTES = 2**30


class BufferedTile(Tile):
    """The compiler may double every buffer between the cube and the vector cores."""

    suffix = ", no-limit buffers"


class UbSumTile(Tile):
    """The products of `dot_scaled` are added in UB, and not in L0C."""

    suffix = ", summed in UB"


@dataclass(frozen=True, kw_only=True)
class UnpackedTile(Tile):
    """Of a 16-bit GEMM, on operands that a pass has unpacked into scratch memory."""

    unpacks = True
    suffix = ", unpacked"
    exact: Tile  # redoes the GEMM where a block scale was too extreme to fold
    pass_rows: int  # that the pass takes at a time


def unpacked_tiles(request: Request, m: int, n: int, exact: Tile, pass_rows: int) -> list[Tile]:
    if not _may_unpack(request):
        return []
    return [UnpackedTile(m, n, 256, wide_cost(m, n), exact=exact, pass_rows=pass_rows)]


def _may_unpack(request: Request) -> bool:
    gemm, memory = request.gemm, request.memory
    if gemm.groups or gemm.b.dtype not in FP8_DTYPES or memory.a_computed or memory.long_offsets:
        return False
    weight_only = gemm.a.dtype not in FP8_DTYPES
    if gemm.span and gemm.a.dtype == torch.float16:  # it lacks the range of a scaled weight
        return False
    if gemm.span == 128 and not (weight_only or gemm.fast_accum):  # folding these rounds
        return False
    scratch = 2 * gemm.k * (gemm.n if weight_only else gemm.m + gemm.n)
    return gemm.m >= _FEWEST_UNPACKED_ROWS and scratch <= _MOST_SCRATCH_BYTES
