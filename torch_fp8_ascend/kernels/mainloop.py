"""The scaled GEMM of one output tile, shared by the eager kernel and the Inductor template.

The template splices in the text of these functions, so they may name only `tl` and each other,
and must stay within what Triton-Ascend 3.2 parses.
"""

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
def load_block(
    operand: tl.tensor,
    row0: tl.tensor,
    k0: tl.tensor,
    rows: tl.tensor,
    K: tl.tensor,
    stride: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ACCESS: tl.constexpr,
) -> tl.tensor:
    """A [BLOCK_ROWS, BLOCK_K] block of an operand, with zeros past its edges.

    Ascend moves a block straight into L1 only if its last axis has a compile-time stride of 1
    and its address holds no `%`. So each layout loads in memory order, and tails are masked.
    """
    if ACCESS == "descriptor":
        block = operand.load([row0, k0])
    else:
        row = row0 + tl.arange(0, BLOCK_ROWS)
        k = k0 + tl.arange(0, BLOCK_K)
        if ACCESS == "k_contiguous":
            mask = (row[:, None] < rows) & (k[None, :] < K)
            block = tl.load(operand + row[:, None] * stride + k[None, :], mask, 0.0)
        else:
            mask = (k[:, None] < K) & (row[None, :] < rows)
            block = tl.trans(tl.load(operand + k[:, None] * stride + row[None, :], mask, 0.0))
    return block


@triton.jit
def tile_product(
    a: tl.tensor,
    b: tl.tensor,
    m0: tl.tensor,
    n0: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    stride_a: tl.tensor,
    stride_b: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ACCESS_A: tl.constexpr,
    ACCESS_B: tl.constexpr,
    WIDEN: tl.constexpr,
    PROMOTE_EVERY: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """One fp32 tile of A @ B, before scaling."""
    if SWAP:
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    else:
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in range(0, K, BLOCK_K):
        x = load_block(a, m0, k0, M, K, stride_a, BLOCK_M, BLOCK_K, ACCESS_A)
        w = load_block(b, n0, k0, N, K, stride_b, BLOCK_N, BLOCK_K, ACCESS_B)
        if WIDEN:  # bf16 holds every e4m3 and e5m2 value exactly
            x = x.to(tl.bfloat16)
            w = w.to(tl.bfloat16)
        if SWAP:
            acc = tl.dot(w, tl.trans(x), acc, max_num_imprecise_acc=PROMOTE_EVERY)
        else:
            acc = tl.dot(x, tl.trans(w), acc, max_num_imprecise_acc=PROMOTE_EVERY)
    if SWAP:
        acc = tl.trans(acc)
    return acc


@triton.jit
def finish_tile(
    acc: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    scale_a: tl.tensor,
    scale_b: tl.tensor,
    bias: tl.tensor,
    scale_result: tl.tensor,
    RECIPE_A: tl.constexpr,
    RECIPE_B: tl.constexpr,
    SATURATE_AT: tl.constexpr,
) -> tl.tensor:
    """(acc * scale_a * scale_b + bias) * scale_result in fp32, ready for its one rounding."""
    if RECIPE_A == "rowwise":
        acc = acc * tl.load(scale_a + m, m < M, 0.0)[:, None]
    else:
        acc = acc * tl.load(scale_a)
    if RECIPE_B == "rowwise":
        acc = acc * tl.load(scale_b + n, n < N, 0.0)[None, :]
    else:
        acc = acc * tl.load(scale_b)
    if bias is not None:
        acc = acc + tl.load(bias + n, n < N, 0.0).to(tl.float32)[None, :]
    if scale_result is not None:
        acc = acc * tl.load(scale_result)
    if SATURATE_AT is not None:
        # What Ascend's FP8 cast does on overflow is unknown, so it never sees one. Propagating
        # NaN keeps it visible, and needs less UB there than dropping it.
        acc = tl.clamp(acc, -SATURATE_AT, SATURATE_AT, propagate_nan=tl.PropagateNan.ALL)
    return acc
