"""Which part of a GEMM each program takes. Templates splice these."""

import triton
import triton.language as tl


@triton.jit
def tile_origin(
    tile: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """First row and column of a tile. Tiles walk GROUP_M rows at a time, to reuse B from L2."""
    tiles_per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first_row = tile // tiles_per_group * GROUP_M
    rows = tl.minimum(tl.cdiv(M, BLOCK_M) - first_row, GROUP_M)
    within = tile % tiles_per_group
    return (first_row + within % rows) * BLOCK_M, within // rows * BLOCK_N


@triton.jit
def spread_count(
    M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """The tiles across N. Where whole ones would leave a program idle, there are more."""
    return tl.maximum(tl.cdiv(N, BLOCK_N), tl.num_programs(0) // tl.cdiv(M, BLOCK_M))


@triton.jit
def spread_origin(
    tile: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    across: tl.tensor,
    BLOCK_M: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """As tile_origin, and where its columns stop. They share N evenly, in the cube's 16s."""
    m0, index = tile_origin(tile, M, across, BLOCK_M, 1, GROUP_M)
    each, spare = tl.cdiv(N, 16) // across, tl.cdiv(N, 16) % across
    start = index * each + tl.minimum(index, spare)
    stop = (index + 1) * each + tl.minimum(index + 1, spare)
    return m0, start * 16, tl.minimum(stop * 16, N)


@triton.jit
def whole_tiles(tiles: tl.tensor, programs: tl.tensor, TAIL_TILES: tl.constexpr) -> tl.tensor:
    """A last round of up to TAIL_TILES would leave most cores idle, so those are cut in parts."""
    rest = tiles % programs
    return tl.where((tiles > programs) & (rest <= TAIL_TILES), tiles - rest, tiles)


# fmt: off
@triton.jit
def part_origin(
    part: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    GROUP_M: tl.constexpr, TAIL_M: tl.constexpr, TAIL_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As tile_origin, with every tile cut in parts of TAIL_M by TAIL_N."""
    DOWN: tl.constexpr = BLOCK_M // TAIL_M
    ACROSS: tl.constexpr = BLOCK_N // TAIL_N
    m0, n0 = tile_origin(part // (DOWN * ACROSS), M, N, BLOCK_M, BLOCK_N, GROUP_M)
    return m0 + part % DOWN * TAIL_M, n0 + part // DOWN % ACROSS * TAIL_N
# fmt: on


@triton.jit
def k_range(K: tl.tensor, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The part of the sum that this program takes."""
    if SPLITS == 1:
        start = 0
        stop = K
    else:
        span = tl.cdiv(K, BLOCK_K * SPLITS) * BLOCK_K
        start = tl.program_id(1) * span
        stop = start + tl.minimum(span, K - start)
    return start, stop
