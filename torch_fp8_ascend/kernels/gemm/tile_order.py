"""Where a tile lies, from its number."""

import triton
import triton.language as tl


# fmt: off
@triton.jit
def tile_origin(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """First row and column of a tile. Tiles walk GROUP_M rows at a time, to reuse B from L2."""
    tiles_per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first_row = tile // tiles_per_group * GROUP_M
    rows = tl.minimum(tl.cdiv(M, BLOCK_M) - first_row, GROUP_M)
    within = tile % tiles_per_group
    return (first_row + within % rows) * BLOCK_M, within // rows * BLOCK_N


@triton.jit
def balanced_origin(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, across: tl.tensor,
    BLOCK_M: tl.constexpr, GROUP_M: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """As tile_origin, and where its columns stop. `across` tiles share N, in the cube's 16s."""
    m0, index = tile_origin(tile, M, across, BLOCK_M=BLOCK_M, BLOCK_N=1, GROUP_M=GROUP_M)
    each, spare = tl.cdiv(N, 16) // across, tl.cdiv(N, 16) % across
    start = index * each + tl.minimum(index, spare)
    stop = (index + 1) * each + tl.minimum(index + 1, spare)
    return m0, start * 16, tl.minimum(stop * 16, N)
# fmt: on


@triton.jit
def k_range(K: tl.tensor, BLOCK_K: tl.constexpr, SPLIT_K: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The part of K that this program takes."""
    if SPLIT_K == 1:
        start, stop = 0, K
    else:
        span = tl.cdiv(K, BLOCK_K * SPLIT_K) * BLOCK_K
        start = tl.program_id(1) * span
        stop = start + tl.minimum(span, K - start)
    return start, stop
