"""Tiles for emulated FP8. `make ascend-check` holds them to the 910B's UB of 192 KiB."""

import torch

from torch_fp8_ascend.backends.ascend.costs import decoding_cost, tile_cost
from torch_fp8_ascend.backends.ascend.forms import FoldedTile, unpacked_tiles
from torch_fp8_ascend.backends.request import DECODE_ROWS, Request
from torch_fp8_ascend.kernels.config import Multiply, Tile
from torch_fp8_ascend.scaling.recipes import Recipe

_SHAPES = ((16, 64), (16, 128), (64, 64), (64, 128))
_GATED_PREFILL_SHAPES = [(64, 128), (256, 64)]
_PREFILL_SHAPES = [(64, 128), (128, 128), (256, 128)]
_UNPACKED_SHAPES = {1: (64, 64), 2: (128, 256), 4: (128, 128)}  # by the bytes of a result
# Four fp32 tiles and a 16-bit one, loaded or stored: all that a 950's 128x128 leaves. Smaller tiles
# get no more, so that `make ascend-check` compiles the largest epilogue of every kernel.
EPILOGUE_BYTES = 18


def tiles(request: Request, multiply: Multiply) -> list[Tile]:
    gemm = request.gemm
    usual = (_layer_tiles if request.is_layer else _plain_tiles)(request, multiply)
    if not _is_weight_only_prefill(request):
        return usual
    shapes = _GATED_PREFILL_SHAPES if request.gated else _PREFILL_SHAPES
    if not gemm.span:
        shapes = list(dict.fromkeys([*((x.m, x.n) for x in usual), *shapes]))
        return [Tile(m, n, 128, decoding_cost(m, n)) for m, n in shapes]
    if gemm.a.dtype == torch.float16:  # it lacks the range of a scaled weight
        return usual
    return [*(FoldedTile(m, n, gemm.span, decoding_cost(m, n)) for m, n in shapes), *usual]


def _is_weight_only_prefill(request: Request) -> bool:
    """Every tile decodes its weights anew, so experts with many rows want tall ones."""
    gemm = request.gemm
    has_many_rows = gemm.groups is not None and gemm.m > DECODE_ROWS * gemm.groups.count
    return request.of_experts and has_many_rows and gemm.a.dtype.itemsize == 2


def _plain_tiles(request: Request, multiply: Multiply) -> list[Tile]:
    gemm, span, encodes = request.gemm, request.gemm.span, request.gemm.out_dtype.itemsize == 1
    shapes = [(m, n) for m, n in _SHAPES if m == DECODE_ROWS or not request.prologue_rows]
    if request.epilogue or span or encodes:
        shapes = [(m, n) for m, n in shapes if m * n <= 64 * 64]
    if gemm.b.recipe is Recipe.BLOCK_1X128:  # broadcasting gathered scales down 64x64 overflows UB
        shapes = [(64, 32) if shape == (64, 64) else shape for shape in shapes]
    if span and request.epilogue:  # its temporaries fill UB at 16x128, and overflow it at 64x64
        shapes = [(16, 64)] if request.prologue_rows else [(16, 64), (64, 32)]
    if span == 32:  # the narrower one shares a decode GEMM out more evenly
        shapes = [(16, 32), (16, 64)]
    if span and encodes:  # grouped, encoding the result overflows UB at 16x64
        shapes = [(16, 32)]
    k, room = gemm.step or 128, EPILOGUE_BYTES
    packed = [Tile(m, n, k, tile_cost(gemm, multiply, m, n), epilogue_room=room) for m, n in shapes]
    wide = _UNPACKED_SHAPES[gemm.out_dtype.itemsize]
    return [*unpacked_tiles(request, *wide, exact=packed[-1], pass_rows=16), *packed]


def _layer_tiles(request: Request, multiply: Multiply) -> list[Tile]:
    gemm = request.gemm
    shapes = [(16, 32), (16, 64), (64, 32), (64, 64), (128, 32), (128, 64)]
    # Gathered scales fill UB.
    if request.prologue_rows or gemm.b.recipe in (Recipe.BLOCK_1X128, Recipe.BLOCK_1X32):
        shapes = shapes[:2]
    elif request.epilogue and gemm.span:  # a compiled activation has more temporaries than ours
        shapes = shapes[:3]
    return [Tile(m, n, gemm.step or 128, tile_cost(gemm, multiply, m, n)) for m, n in shapes]
