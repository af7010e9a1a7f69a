"""The Ascend 950. `make ascend-check` holds every tile here to the chip's memories."""

import dataclasses
import functools

from torch_fp8_ascend.kernels.config import Tile
from torch_fp8_ascend.targets import ascend_910b
from torch_fp8_ascend.targets.target import DECODE_ROWS, Needs, Target, VectorUnit

# Of UB's 248 KiB, Inductor's compile mode may keep 32 for SIMT, and scales and bias take a few.
_UB_BYTES = 208 * 1024
# What a tile takes of UB, from the compiler's reports: its fp32 sum, double-buffered; and for an
# operand element that is widened there, its copies before and after, and after repacking.
_SUM_BYTES = 8
_WIDENING_BYTES = 7
_RUNNING_SUM_BYTES = 4
# Four fp32 tiles and a 16-bit one, loaded or stored: all that 128x128 leaves. Smaller tiles get no
# more, so that `make ascend-check` compiles the largest epilogue of every kernel.
_EPILOGUE_BYTES = 18

# The narrow tiles give every core work when M or N is small.
_SHAPES = ((16, 64), (16, 128), (16, 256), (64, 128), (64, 256), (128, 128))
# 256x256 does not fit L0C. This one fills UB with a 16-bit output, so nothing can join it.
_LARGEST = Tile(128, 256, 512, cost=(128 + 256,), spread=True, epilogue_room=0)


def _tile(m: int, n: int, widen: bool) -> Tile:
    k = 128 if widen else 512  # the cube wants rows of 512 bytes
    # The two vector cores beside a cube each take half of everything.
    free = 2 * _UB_BYTES - widen * (m + n) * k * _WIDENING_BYTES
    room = min(free // (m * n) - _SUM_BYTES, _EPILOGUE_BYTES)
    # Nothing has been timed on this chip, so a tile costs the bytes that it loads.
    return Tile(m, n, k, cost=(m + n,), spread=True, epilogue_room=room)


def _block_tiles(needs: Needs, k: int) -> list[Tile]:
    """Each step's product passes through UB to be scaled, and the sum stays there beside it."""
    shapes = [(m, n) for m, n in _SHAPES if n <= 128]
    shapes = [(m, n) for m, n in shapes if m == DECODE_ROWS] if needs.prologue_rows else shapes
    if needs.span == 32:  # swizzled scales take as much UB again as the sum
        shapes = [(m, n) for m, n in shapes if m <= 64]
    if needs.widen and needs.span < 128:  # these hold several more tiles of temporaries
        shapes = [(16, 64), (64, 64)]
    tiles = []
    for m, n in shapes:
        free = 2 * _UB_BYTES - needs.widen * (m + n) * k * _WIDENING_BYTES
        sums = needs.k_parts * (_SUM_BYTES + _RUNNING_SUM_BYTES)
        room = min(free // (m * n) - sums, _EPILOGUE_BYTES)
        tiles.append(Tile(m, n, k, cost=(m + n,), epilogue_room=room))
    wanted = _EPILOGUE_BYTES if needs.epilogue else needs.out_bytes
    return [tile for tile in tiles if (tile.epilogue_room or 0) >= wanted]


@functools.cache
def _tiles(needs: Needs) -> list[Tile]:
    if needs.as_bytes:
        return ascend_910b.tiles(needs)
    if needs.dot_scaled:  # no public compiler takes it, so this leaves half of each memory spare
        tiles = [_tile(m, n, False) for m, n in _SHAPES if n <= 128]
        return [dataclasses.replace(tile, k=256, spread=False) for tile in tiles]
    if needs.step:
        return _block_tiles(needs, needs.step)
    if needs.prologue_rows:  # computing A takes UB too, so these are narrower and shorter
        k = 128 if needs.widen else 256
        return [dataclasses.replace(_tile(DECODE_ROWS, n, needs.widen), k=k) for n in (64, 128)]
    wanted = _EPILOGUE_BYTES if needs.epilogue else needs.out_bytes
    tiles = [_tile(m, n, needs.widen) for m, n in _SHAPES]
    fitting = [tile for tile in tiles if (tile.epilogue_room or 0) >= wanted]
    return fitting if needs.widen or wanted > 2 else [*fitting, _LARGEST]


def ascend_950(cube_cores: int) -> Target:
    vector = VectorUnit(
        programs=2 * cube_cores,
        block=8192,
        longest_row=8192,
        scan_block=2048,
        full_blocks=3,
        lone_row_needs_loop=True,
    )
    # The compiler picks the cube routine from A's type alone, and reads B's bytes as that type.
    return Target(
        "Ascend 950",
        cube_cores,
        _tiles,
        vector,
        mixed_dot=False,
        scaled_dot=True,
        vendor_gemm=True,
        self_check=True,
        largest_split_tile=16 * 128,
    )
