"""The Ascend 910B and 910C. They have no FP8 unit, and their compiler refuses FP8 types."""

import functools

from torch_fp8_ascend.kernels.config import Tile
from torch_fp8_ascend.targets.target import DECODE_ROWS, Needs, Target, VectorUnit

# Every byte is decoded in a UB of 192 KiB. `make ascend-check` holds these to it.
_SHAPES = ((16, 64), (16, 128), (64, 64), (64, 128))
_EPILOGUE_BYTES = 18


@functools.cache
def tiles(needs: Needs) -> list[Tile]:
    shapes = [(m, n) for m, n in _SHAPES if m == DECODE_ROWS or not needs.prologue_rows]
    if needs.epilogue or needs.span or needs.out_bytes == 1:
        shapes = [(m, n) for m, n in shapes if m * n <= 64 * 64]
    if needs.b_is_1x128:  # where its scales are gathered, spreading them down 64x64 overflows UB
        shapes = [(64, 32) if shape == (64, 64) else shape for shape in shapes]
    if needs.span and needs.epilogue:  # its temporaries fill UB at 16x128, and overflow it at 64x64
        shapes = [(16, 64)] if needs.prologue_rows else [(16, 64), (64, 32)]
    if needs.span == 32:
        shapes = [(16, 64)]
    if needs.span and needs.out_bytes == 1:  # grouped, encoding the result overflows UB at 16x64
        shapes = [(16, 32)]
    # Nothing has been timed on this chip, so a tile costs the bytes that it decodes.
    return [
        Tile(m, n, needs.step or 128, cost=(m + n,), epilogue_room=_EPILOGUE_BYTES)
        for m, n in shapes
    ]


def ascend_910b(cube_cores: int) -> Target:
    vector = VectorUnit(
        programs=2 * cube_cores, block=2048, longest_row=2048, scan_block=1024, full_blocks=3
    )
    return Target(
        "Ascend 910B",
        cube_cores,
        tiles,
        vector,
        mixed_dot=False,
        fp8="bytes",
        self_check=True,
        largest_split_tile=16 * 128,
    )
