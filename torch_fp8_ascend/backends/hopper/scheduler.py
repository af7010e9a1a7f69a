"""Hopper's scheduler of a dense GEMM. It adds PDL, a flattened loop and a tail."""

import triton
import triton.language as tl

from torch_fp8_ascend.backends.hopper.operands import prefetch_rows
from torch_fp8_ascend.backends.hopper.ptx import pdl_wait_and_launch_next
from torch_fp8_ascend.backends.hopper.slots import ENTRY
from torch_fp8_ascend.kernels.gemm import dense
from torch_fp8_ascend.kernels.gemm.driver import compute_tile
from torch_fp8_ascend.kernels.gemm.tile_order import k_range, tile_origin

_add_partials = dense.split_k_reduce_kernel


# fmt: off
@triton.jit(do_not_specialize=["M", "k_stride_a"])
def scaled_mm_kernel(
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    a: tl.tensor, stride_a: tl.tensor, scale_a: tl.tensor, blocks_a: tl.tensor,
    b: tl.tensor, stride_b: tl.tensor, scale_b: tl.tensor, blocks_b: tl.tensor, bias: tl.tensor,
    b2: tl.tensor, scale_b2: tl.tensor, blocks_b2: tl.tensor, bias2: tl.tensor,
    row_stride_a: tl.tensor, k_stride_a: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor, stride_out: tl.tensor,
    tail_a: tl.tensor, tail_b: tl.tensor, tail_out: tl.tensor,
    weights: tl.tensor, stride_weights: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    LIMIT: tl.constexpr, LONG_OFFSETS: tl.constexpr, GROUP_M: tl.constexpr,
    SPLIT_K: tl.constexpr, FLATTEN: tl.constexpr, PDL: tl.constexpr, TAIL_TILES: tl.constexpr,
    TAIL_N: tl.constexpr, TAIL_K: tl.constexpr, TAIL_STAGES: tl.constexpr, AHEAD: tl.constexpr,
) -> None:
    if PDL:  # a template does both of these itself, before it reads A's rows
        if AHEAD:
            prefetch_first_tile(weights, stride_weights, M, N, K, BLOCK_M, BLOCK_N, BLOCK_K,
                                GROUP_M, SPLIT_K, AHEAD)
        ENTRY()
    k_start, k_stop = k_range(K, BLOCK_K=BLOCK_K, SPLIT_K=SPLIT_K)
    tiles, programs = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), tl.num_programs(0)
    whole = tiles
    if TAIL_TILES:  # so short a last wave would leave most cores idle, so its tiles are cut up
        rest = tiles % programs
        whole = tl.where((tiles > programs) & (rest <= TAIL_TILES), tiles - rest, tiles)
    for tile in tl.range(tl.program_id(0), whole, programs, flatten=FLATTEN):
        m0, n0 = tile_origin(tile, M, N, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, GROUP_M=GROUP_M)
        compute_tile(m0, n0, M, N, k_start, k_stop, a, stride_a, scale_a, blocks_a,
                     b, stride_b, scale_b, blocks_b, bias, b2, scale_b2, blocks_b2, bias2,
                     row_stride_a, k_stride_a, row_stride_b, k_stride_b,
                     scale_result, out, out2, stride_out, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N,
                     BLOCK_K=BLOCK_K, STAGES=STAGES, LIMIT=LIMIT, LONG_OFFSETS=LONG_OFFSETS)
    if TAIL_TILES:
        PARTS: tl.constexpr = BLOCK_N // TAIL_N
        for part in range(whole * PARTS + tl.program_id(0), tiles * PARTS, programs):
            m0, n0 = tile_origin(part // PARTS, M, N,
                                 BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, GROUP_M=GROUP_M)
            n0 += part % PARTS * TAIL_N
            compute_tile(m0, n0, M, N, k_start, k_stop, tail_a, stride_a, scale_a, blocks_a,
                         tail_b, stride_b, scale_b, blocks_b, bias, None, None, None, None,
                         row_stride_a, k_stride_a, row_stride_b, k_stride_b,
                         scale_result, tail_out, None, stride_out, BLOCK_M=BLOCK_M, BLOCK_N=TAIL_N,
                         BLOCK_K=TAIL_K, STAGES=TAIL_STAGES, LIMIT=LIMIT, LONG_OFFSETS=LONG_OFFSETS)


@triton.jit
def prefetch_first_tile(
    b: tl.tensor, stride_b: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    SPLIT_K: tl.constexpr, AHEAD: tl.constexpr,
) -> None:
    """Memory would be idle while the last kernel ends and this one fills its pipeline."""
    _, n0 = tile_origin(tl.program_id(0), M, N, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, GROUP_M=GROUP_M)
    k_start, k_stop = k_range(K, BLOCK_K=BLOCK_K, SPLIT_K=SPLIT_K)
    prefetch_rows(b, stride_b, n0, k_start, N, k_stop, ROWS=BLOCK_N, COLUMNS=AHEAD)


@triton.jit(do_not_specialize=["M"])
def split_k_reduce_kernel(
    M: tl.tensor, N: tl.tensor, partials: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    out: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LIMIT: tl.constexpr, SPLIT_K: tl.constexpr,
) -> None:
    pdl_wait_and_launch_next()
    _add_partials(M, N, partials, bias, scale_result, out, stride_out,
                  BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, LIMIT=LIMIT, SPLIT_K=SPLIT_K)
# fmt: on
