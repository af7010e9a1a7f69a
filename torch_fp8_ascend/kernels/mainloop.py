"""The scaled GEMM of one output tile, shared by the eager kernel and the Inductor template.

The template splices in the text of these functions, so they may name only `tl`, each other and
those in scales.py. They must stay within what Triton-Ascend 3.2 parses.
"""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.scales import saturate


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


@triton.jit
def empty_sum(BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SWAP: tl.constexpr) -> tl.tensor:
    if SWAP:
        acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    else:
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    return acc


@triton.jit
def multiply_add(
    acc: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    WIDEN: tl.constexpr,
    PROMOTE_EVERY: tl.constexpr,
    SWAP: tl.constexpr,
) -> tl.tensor:
    """acc + x @ w.T, or with SWAP its transpose."""
    if WIDEN:  # bf16 holds every e4m3 and e5m2 value exactly
        if x.dtype == tl.bfloat16:
            if w.dtype == tl.float8e5:  # on CUDA, the direct cast loses infinities and NaN
                w = w.to(tl.float16)
        x = x.to(tl.bfloat16)
        w = w.to(tl.bfloat16)
    if SWAP:
        acc = tl.dot(w, tl.trans(x), acc, max_num_imprecise_acc=PROMOTE_EVERY)
    else:
        acc = tl.dot(x, tl.trans(w), acc, max_num_imprecise_acc=PROMOTE_EVERY)
    return acc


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
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """One fp32 tile of A @ B, before scaling."""
    acc = empty_sum(BLOCK_M, BLOCK_N, SWAP)
    start, stop = k_range(K, BLOCK_K, SPLITS)
    for k0 in range(start, stop, BLOCK_K):
        x = load_block(a, m0, k0, M, K, stride_a, BLOCK_M, BLOCK_K, ACCESS_A)
        w = load_block(b, n0, k0, N, K, stride_b, BLOCK_N, BLOCK_K, ACCESS_B)
        acc = multiply_add(acc, x, w, WIDEN, PROMOTE_EVERY, SWAP)
    if SWAP:
        acc = tl.trans(acc)
    return acc


@triton.jit
def sum_splits(
    partials: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Adds the [SPLITS, M, N] parts of a split sum in a fixed order, so that results repeat."""
    first = partials + m[:, None] * N + n[None, :]
    mask = (m[:, None] < M) & (n[None, :] < N)
    acc = tl.load(first, mask, 0.0)
    for split in tl.static_range(1, SPLITS):
        acc += tl.load(first + split * M * N, mask, 0.0)
    return acc


@triton.jit
def finish_tile(
    acc: tl.tensor,
    n: tl.tensor,
    N: tl.tensor,
    bias: tl.tensor,
    scale_result: tl.tensor,
    SATURATE_AT: tl.constexpr,
) -> tl.tensor:
    """(acc + bias) * scale_result of a scaled tile in fp32, ready for its one rounding."""
    if bias is not None:
        acc = acc + tl.load(bias + n, n < N, 0.0).to(tl.float32)[None, :]
    if scale_result is not None:
        acc = acc * tl.load(scale_result)
    if SATURATE_AT is not None:
        acc = saturate(acc, SATURATE_AT)
    return acc
