"""The eager scaled GEMM: a persistent grid of programs over the shared main loop."""

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import narrow
from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.mainloop import (
    finish_tile,
    k_range,
    scale_tile,
    sum_splits,
    tile_origin,
    tile_product,
)
from torch_fp8_ascend.kernels.operands import Inputs, as_stored, operand_arguments, run_stride
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP8_MAX


# fmt: off
@triton.jit
def _write_tile(
    tile: tl.tensor,
    a: tl.tensor, b: tl.tensor, out: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    stride_a: tl.tensor, stride_b: tl.tensor, stride_out: tl.tensor,
    scale_a: tl.tensor, scale_b: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    ACCESS_A: tl.constexpr, FORMAT_A: tl.constexpr, RECIPE_A: tl.constexpr, LAYOUT_A: tl.constexpr,
    ACCESS_B: tl.constexpr, FORMAT_B: tl.constexpr, RECIPE_B: tl.constexpr, LAYOUT_B: tl.constexpr,
    MULTIPLY: tl.constexpr, PROMOTE_EVERY: tl.constexpr, SWAP: tl.constexpr,
    HALVES: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr,
    SPLITS: tl.constexpr, SATURATE_AT: tl.constexpr,
) -> None:
    m0, n0 = tile_origin(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
    start, stop = k_range(K, BLOCK_K, SPLITS)
    acc = tile_product(a, b, m0, n0, M, N, start, stop, stride_a, stride_b, blocks_a, blocks_b,
                       0, 0, row_stride_a, k_stride_a, row_stride_b, k_stride_b,
                       BLOCK_M, BLOCK_N, BLOCK_K, ACCESS_A, FORMAT_A, RECIPE_A, LAYOUT_A,
                       ACCESS_B, FORMAT_B, RECIPE_B, LAYOUT_B, MULTIPLY, PROMOTE_EVERY, SWAP,
                       HALVES, STAGES, UNROLL)
    m = m0 + tl.arange(0, BLOCK_M)
    n = n0 + tl.arange(0, BLOCK_N)
    acc = scale_tile(acc, m, n, M, N, scale_a, scale_b, RECIPE_A, RECIPE_B)
    acc = finish_tile(acc, n, N, bias, scale_result, SATURATE_AT)
    mask = (m[:, None] < M) & (n[None, :] < N)
    tl.store(out + m[:, None] * stride_out + n[None, :], narrow(acc, out, SATURATE_AT), mask)


# M is the token count: specialising on it would compile again as batches change.
@triton.jit(do_not_specialize=["M", "k_stride_a"])
def scaled_mm_kernel(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    stride_a: tl.tensor, stride_b: tl.tensor, stride_out: tl.tensor,
    scale_a: tl.tensor, scale_b: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    ACCESS_A: tl.constexpr, FORMAT_A: tl.constexpr, RECIPE_A: tl.constexpr, LAYOUT_A: tl.constexpr,
    ACCESS_B: tl.constexpr, FORMAT_B: tl.constexpr, RECIPE_B: tl.constexpr, LAYOUT_B: tl.constexpr,
    MULTIPLY: tl.constexpr, PROMOTE_EVERY: tl.constexpr, SWAP: tl.constexpr,
    HALVES: tl.constexpr, STAGES: tl.constexpr, UNROLL: tl.constexpr,
    SPLITS: tl.constexpr, SATURATE_AT: tl.constexpr,
    FLATTEN: tl.constexpr, LONG_OFFSETS: tl.constexpr,
) -> None:
    if LONG_OFFSETS:
        stride_a, stride_b = tl.cast(stride_a, tl.int64), tl.cast(stride_b, tl.int64)
        row_stride_a, k_stride_a = tl.cast(row_stride_a, tl.int64), tl.cast(k_stride_a, tl.int64)
        row_stride_b, k_stride_b = tl.cast(row_stride_b, tl.int64), tl.cast(k_stride_b, tl.int64)
        stride_out = tl.cast(stride_out, tl.int64)
    if SPLITS > 1:
        out += tl.program_id(1) * M * stride_out
    tiles = tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N)
    # Two loops, because Triton-Ascend 3.2 refuses the `flatten` keyword whatever its value.
    if FLATTEN:
        for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
            _write_tile(tile, a, b, out, M, N, K, stride_a, stride_b, stride_out, scale_a, scale_b,
                        bias, scale_result, blocks_a, row_stride_a, k_stride_a,
                        blocks_b, row_stride_b, k_stride_b, BLOCK_M, BLOCK_N, BLOCK_K, GROUP_M,
                        ACCESS_A, FORMAT_A, RECIPE_A, LAYOUT_A, ACCESS_B, FORMAT_B, RECIPE_B,
                        LAYOUT_B, MULTIPLY, PROMOTE_EVERY, SWAP, HALVES, STAGES, UNROLL,
                        SPLITS, SATURATE_AT)
    else:
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            _write_tile(tile, a, b, out, M, N, K, stride_a, stride_b, stride_out, scale_a, scale_b,
                        bias, scale_result, blocks_a, row_stride_a, k_stride_a,
                        blocks_b, row_stride_b, k_stride_b, BLOCK_M, BLOCK_N, BLOCK_K, GROUP_M,
                        ACCESS_A, FORMAT_A, RECIPE_A, LAYOUT_A, ACCESS_B, FORMAT_B, RECIPE_B,
                        LAYOUT_B, MULTIPLY, PROMOTE_EVERY, SWAP, HALVES, STAGES, UNROLL,
                        SPLITS, SATURATE_AT)


@triton.jit(do_not_specialize=["M"])
def sum_splits_kernel(
    partials: tl.tensor, out: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    M: tl.tensor, N: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, SATURATE_AT: tl.constexpr,
) -> None:
    m = tl.arange(0, BLOCK_M)
    n = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = sum_splits(partials, m, n, M, N, SPLITS)
    acc = finish_tile(acc, n, N, bias, scale_result, SATURATE_AT)
    target = out + m[:, None] * tl.cast(stride_out, tl.int64) + n[None, :]
    tl.store(target, narrow(acc, out, SATURATE_AT), (m[:, None] < M) & (n[None, :] < N))
# fmt: on


def gemm_launches(
    gemm: Gemm, config: GemmConfig, inputs: Inputs, out: torch.Tensor
) -> list[Launch]:
    """`out` is row-major."""
    tile, splits = config.tile, config.splits
    limit, out = FP8_MAX.get(out.dtype), as_stored(out, config.multiply == "bytes")
    finish = {"bias": inputs.bias, "scale_result": inputs.scale_result, "SATURATE_AT": limit}
    sums = out if splits == 1 else out.new_empty((splits * gemm.m, gemm.n), dtype=torch.float32)
    product = Launch(
        scaled_mm_kernel,
        (min(config.max_programs, tile.count(gemm.m, gemm.n)), splits, 1),
        out=sums,
        M=gemm.m,
        N=gemm.n,
        K=gemm.k,
        stride_out=run_stride(sums),
        SPLITS=splits,
        FLATTEN=tile.flatten,
        LONG_OFFSETS=config.long_offsets,
        **(finish if splits == 1 else dict.fromkeys(finish)),
        **operand_arguments(gemm, config, inputs),
    )
    if splits == 1:
        return [product]
    total = Launch(
        sum_splits_kernel,
        (tile.count(gemm.m, gemm.n), 1, 1),
        partials=sums,
        out=out,
        M=gemm.m,
        N=gemm.n,
        stride_out=run_stride(out),
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        SPLITS=splits,
        **finish,
    )
    return [product, total]
