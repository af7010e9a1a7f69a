"""The Ascend 950's tiles. `make ascend-check` holds every one to the chip's memories."""

from dataclasses import replace

from torch_fp8_ascend.backends.ascend import tiles_910b
from torch_fp8_ascend.backends.ascend.costs import TWO_MX_LOOPS, tile_cost
from torch_fp8_ascend.backends.ascend.forms import BufferedTile, UbSumTile, unpacked_tiles
from torch_fp8_ascend.backends.ascend.tiles_910b import EPILOGUE_BYTES
from torch_fp8_ascend.backends.request import DECODE_ROWS, Request
from torch_fp8_ascend.kernels.config import Multiply, Tile

# Of UB's 248 KiB, a compile mode may keep 32 for SIMT, and scales and bias take a few.
_UB_BYTES = 208 * 1024
# What a tile takes of UB, from the compiler's reports: its fp32 result, double-buffered; an
# accumulator kept there; and an upcast operand's copies before, after, and after repacking.
_RESULT_BYTES, _ACCUMULATOR_BYTES, _UPCAST_BYTES = 8, 4, 7

# The narrow tiles give every core work when M or N is small.
_SHAPES = ((16, 64), (16, 128), (16, 256), (64, 128), (64, 256), (128, 128))
# 256x256 does not fit L0C. This one fills UB with a 16-bit output, so nothing can join it.
_LARGEST = Tile(128, 256, 512, cost=(), balanced=True)  # `tiles` fills in every cost


def tiles(request: Request, multiply: Multiply) -> list[Tile]:
    if multiply == "emulated":
        return tiles_910b.tiles(request, multiply)
    if request.is_layer:
        return _layer_tiles(request, multiply)
    gemm, offered = request.gemm, _other_forms(request, multiply) + _plain_tiles(request, multiply)
    offered = [replace(x, cost=tile_cost(gemm, multiply, x.m, x.n)) for x in offered]
    if multiply == "fp8" and gemm.span != 32:  # the cube takes these as they are, twice as fast
        return offered
    exact = _plain_tiles(request, "fp8" if multiply == "dot_scaled" else multiply)[-1]
    wide = 128, 256 if gemm.out_dtype.itemsize == 2 else 128
    return [*unpacked_tiles(request, *wide, exact=exact, pass_rows=32), *offered]


def _layer_tiles(request: Request, multiply: Multiply) -> list[Tile]:
    gemm, upcast = request.gemm, multiply == "upcast"
    shapes = [(16, 64), (16, 128), (64, 64), (64, 128), (128, 128)]
    if request.prologue_rows:
        shapes = shapes[:2]
    elif gemm.span == 32 and multiply != "dot_scaled":
        shapes = shapes[:4]
    k = 128 if upcast else 256 if request.prologue_rows else 512
    costs = {shape: tile_cost(gemm, multiply, *shape)[0] for shape in shapes}
    if multiply != "dot_scaled":
        return [Tile(m, n, gemm.step or k, (cost,)) for (m, n), cost in costs.items()]
    tall = TWO_MX_LOOPS if request.gated else 1
    return [
        UbSumTile(m, n, k, (costs[m, n] * (tall if m > DECODE_ROWS else 1),)) for m, n in shapes
    ]


def _other_forms(request: Request, multiply: Multiply) -> list[Tile]:
    gemm, memory = request.gemm, request.memory
    if request.prologue_rows and multiply == "dot_scaled":
        return [UbSumTile(DECODE_ROWS, n, 256, cost=()) for n in (64, 128)]
    if (gemm.groups and request.cut != "m") or request.prologue_rows:
        return []
    may_fill_ub = gemm.out_dtype.itemsize == 2 and not (request.epilogue or gemm.groups)
    if multiply == "dot_scaled" and memory.a_k_major and not memory.b_k_major:
        held = _RESULT_BYTES + _ACCUMULATOR_BYTES
        summed: list[Tile] = [
            UbSumTile(**vars(_tile(m, n, 512, False, held))) for m, n in _SHAPES if n <= 128
        ]
        return [*summed, UbSumTile(128, 256, 512, cost=())] if may_fill_ub else summed
    if multiply == "fp8" and gemm.recipe == "1x128 by 128x128" and may_fill_ub:
        return [BufferedTile(256, 128, 128, cost=())]
    return []


def _plain_tiles(request: Request, multiply: Multiply) -> list[Tile]:
    upcast, step = multiply == "upcast", request.gemm.step
    wanted = EPILOGUE_BYTES if request.epilogue else request.gemm.out_dtype.itemsize
    if multiply == "dot_scaled":  # this leaves half of each memory spare
        shapes = [(m, n) for m, n in _SHAPES if m == DECODE_ROWS or not request.prologue_rows]
        return [_tile(m, n, 256, False) for m, n in shapes if n <= 128]
    if step:
        return [x for x in _block_tiles(request, step, upcast) if x.epilogue_room >= wanted]
    if request.prologue_rows:  # computing A takes UB too, so these are narrower and shorter
        shapes, k, wanted = [(DECODE_ROWS, 64), (DECODE_ROWS, 128)], 128 if upcast else 256, 0
    else:
        shapes, k = list(_SHAPES), 128 if upcast else 512  # the cube wants rows of 512 bytes
    offered = [replace(_tile(m, n, k, upcast), balanced=True) for m, n in shapes]
    fitting = [tile for tile in offered if tile.epilogue_room >= wanted]
    return [*fitting, _LARGEST] if 0 < wanted <= 2 and not upcast else fitting


def _tile(m: int, n: int, k: int, upcast: bool, held: int = _RESULT_BYTES) -> Tile:
    # The two vector cores beside a cube each take half of everything.
    free = 2 * _UB_BYTES - upcast * (m + n) * k * _UPCAST_BYTES
    return Tile(m, n, k, cost=(), epilogue_room=min(free // (m * n) - held, EPILOGUE_BYTES))


def _block_tiles(request: Request, k: int, upcast: bool) -> list[Tile]:
    """Each step's product passes through UB to be scaled, and the accumulator stays there."""
    gemm = request.gemm
    tallest = DECODE_ROWS if request.prologue_rows else 128
    if gemm.span == 32:  # swizzled scales take as much UB again as the accumulator
        tallest = min(tallest, 64)
    shapes = [(m, n) for m, n in _SHAPES if n <= 128 and m <= tallest]
    if upcast and gemm.span < 128:  # these hold several more tiles of temporaries
        shapes = [(16, 64), (64, 64)]
    loops = 2 if request.cut == "k" and gemm.a.grid.layout != "swizzled" else 1
    return [_tile(m, n, k, upcast, loops * (_RESULT_BYTES + _ACCUMULATOR_BYTES)) for m, n in shapes]
