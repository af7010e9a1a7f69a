"""The scheduler of a dense GEMM: a persistent grid, whose second axis is split-K."""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.gemm.driver import add_bias, compute_tile
from torch_fp8_ascend.kernels.gemm.tile_order import balanced_origin, k_range, tile_origin
from torch_fp8_ascend.kernels.slots import EPILOGUE


# fmt: off
# M is the token count: specialising on it would compile again as batches change.
@triton.jit(do_not_specialize=["M", "k_stride_a"])
def scaled_mm_kernel(
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    a: tl.tensor, stride_a: tl.tensor, scale_a: tl.tensor, blocks_a: tl.tensor,
    b: tl.tensor, stride_b: tl.tensor, scale_b: tl.tensor, blocks_b: tl.tensor, bias: tl.tensor,
    b2: tl.tensor, scale_b2: tl.tensor, blocks_b2: tl.tensor, bias2: tl.tensor,
    row_stride_a: tl.tensor, k_stride_a: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    LIMIT: tl.constexpr, LONG_OFFSETS: tl.constexpr, GROUP_M: tl.constexpr,
    SPLIT_K: tl.constexpr, BALANCED: tl.constexpr,
) -> None:
    k_start, k_stop = k_range(K, BLOCK_K=BLOCK_K, SPLIT_K=SPLIT_K)
    down, across = tl.cdiv(M, BLOCK_M), tl.cdiv(N, BLOCK_N)
    if BALANCED:  # where whole tiles would leave a program idle, there are more and narrower ones
        across = tl.maximum(across, tl.num_programs(0) // down)
    for tile in range(tl.program_id(0), down * across, tl.num_programs(0)):
        if BALANCED:
            m0, n0, n_stop = balanced_origin(tile, M, N, across, BLOCK_M=BLOCK_M, GROUP_M=GROUP_M)
        else:
            m0, n0 = tile_origin(tile, M, N, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, GROUP_M=GROUP_M)
            n_stop = N
        compute_tile(m0, n0, M, n_stop, k_start, k_stop, a, stride_a, scale_a, blocks_a,
                     b, stride_b, scale_b, blocks_b, bias, b2, scale_b2, blocks_b2, bias2,
                     row_stride_a, k_stride_a, row_stride_b, k_stride_b,
                     scale_result, out, out2, stride_out, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N,
                     BLOCK_K=BLOCK_K, STAGES=STAGES, LIMIT=LIMIT, LONG_OFFSETS=LONG_OFFSETS)


@triton.jit(do_not_specialize=["M"])
def split_k_reduce_kernel(
    M: tl.tensor, N: tl.tensor, partials: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    out: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LIMIT: tl.constexpr, SPLIT_K: tl.constexpr,
) -> None:
    """Adds the [SPLIT_K, M, N] partial results in a fixed order, so that results repeat."""
    n0 = tl.program_id(0) * BLOCK_N
    m, n = tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N)
    first, inside = partials + m[:, None] * N + n[None, :], (m[:, None] < M) & (n[None, :] < N)
    acc = tl.load(first, inside, 0.0)
    for split in tl.static_range(1, SPLIT_K):
        acc += tl.load(first + split * M * N, inside, 0.0)
    acc = add_bias(acc, bias, n0, N)
    EPILOGUE(acc, None, scale_result, out, None, tl.cast(stride_out, tl.int64), 0, n0, M, N,
             BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, LIMIT=LIMIT)
# fmt: on
