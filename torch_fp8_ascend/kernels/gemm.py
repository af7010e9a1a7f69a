"""The eager scaled GEMM: a persistent grid of programs over the shared main loop."""

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import narrow
from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.kernels.hints import await_inputs
from torch_fp8_ascend.kernels.launch import Launch, overlap_arguments
from torch_fp8_ascend.kernels.mainloop import (
    finish_tile,
    scale_tile,
    sum_splits,
    tile_product,
)
from torch_fp8_ascend.kernels.operands import (
    Inputs,
    as_stored,
    descriptor,
    operand_arguments,
    run_stride,
)
from torch_fp8_ascend.kernels.scales import load_scale
from torch_fp8_ascend.kernels.schedule import (
    k_range,
    part_origin,
    spread_count,
    spread_origin,
    tile_origin,
    whole_tiles,
)
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.formats import FP8_MAX


@triton.jit
def _store_blocks(out_tiles: tl.tensor, m0: tl.tensor, n0: tl.tensor, result: tl.tensor) -> None:
    """A store passes through shared memory, where the operands may leave room for half a tile."""
    ROWS: tl.constexpr = out_tiles.block_shape[0]
    COLUMNS: tl.constexpr = out_tiles.block_shape[1]
    if result.shape[0] > ROWS:
        top, bottom = result.reshape(2, ROWS, COLUMNS).permute(1, 2, 0).split()
        out_tiles.store([m0, n0], top)
        out_tiles.store([m0 + ROWS, n0], bottom)
    elif result.shape[1] > COLUMNS:
        left, right = result.reshape(ROWS, 2, COLUMNS).permute(0, 2, 1).split()
        out_tiles.store([m0, n0], left)
        out_tiles.store([m0, n0 + COLUMNS], right)
    else:
        out_tiles.store([m0, n0], result)


# fmt: off
@triton.jit
def _write_tile(
    m0: tl.tensor, n0: tl.tensor, a: tl.tensor, b: tl.tensor, out_tiles: tl.tensor,
    out: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    stride_a: tl.tensor, stride_b: tl.tensor, stride_out: tl.tensor,
    scale_a: tl.tensor, scale_b: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    FORMAT_A: tl.constexpr, RECIPE_A: tl.constexpr, LAYOUT_A: tl.constexpr,
    FORMAT_B: tl.constexpr, RECIPE_B: tl.constexpr, LAYOUT_B: tl.constexpr,
    MULTIPLY: tl.constexpr, PROMOTE_EVERY: tl.constexpr, SATURATE_AT: tl.constexpr,
    SPLITS: tl.constexpr, SWAP: tl.constexpr, UNROLL: tl.constexpr, EARLY_SCALES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    ACCESS_A: tl.constexpr, ACCESS_B: tl.constexpr, HALVES: tl.constexpr, DEFERRED: tl.constexpr,
) -> None:
    m = m0 + tl.arange(0, BLOCK_M)
    n = n0 + tl.arange(0, BLOCK_N)
    EARLY: tl.constexpr = EARLY_SCALES and (blocks_b is None)
    if EARLY:
        by_row = load_scale(scale_a, m, M, RECIPE_A, 1)
        by_column = load_scale(scale_b, n, N, RECIPE_B, 0)
    start, stop = k_range(K, BLOCK_K, SPLITS)
    acc = tile_product(a, b, m0, n0, M, N, start, stop, stride_a, stride_b, blocks_a, blocks_b,
                       0, 0, row_stride_a, k_stride_a, row_stride_b, k_stride_b,
                       BLOCK_M, BLOCK_N, BLOCK_K, ACCESS_A, FORMAT_A, RECIPE_A, LAYOUT_A,
                       ACCESS_B, FORMAT_B, RECIPE_B, LAYOUT_B, MULTIPLY, PROMOTE_EVERY, SWAP,
                       HALVES, STAGES, UNROLL, DEFERRED, EARLY_SCALES)
    if EARLY:
        acc = acc * by_row * by_column
    else:
        acc = scale_tile(acc, m, n, M, N, scale_a, scale_b, RECIPE_A, RECIPE_B)
    result = narrow(finish_tile(acc, n, N, bias, scale_result, SATURATE_AT), out, SATURATE_AT)
    if out_tiles is None:
        mask = (m[:, None] < M) & (n[None, :] < N)
        tl.store(out + m[:, None] * stride_out + n[None, :], result, mask)
    else:
        _store_blocks(out_tiles, m0, n0, result)


# M is the token count: specialising on it would compile again as batches change.
@triton.jit(do_not_specialize=["M", "k_stride_a"])
def scaled_mm_kernel(
    a: tl.tensor, b: tl.tensor, tail_a: tl.tensor, tail_b: tl.tensor, out_tiles: tl.tensor,
    out: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    stride_a: tl.tensor, stride_b: tl.tensor, stride_out: tl.tensor,
    scale_a: tl.tensor, scale_b: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    FORMAT_A: tl.constexpr, RECIPE_A: tl.constexpr, LAYOUT_A: tl.constexpr,
    FORMAT_B: tl.constexpr, RECIPE_B: tl.constexpr, LAYOUT_B: tl.constexpr,
    MULTIPLY: tl.constexpr, PROMOTE_EVERY: tl.constexpr, SATURATE_AT: tl.constexpr,
    SPLITS: tl.constexpr, SWAP: tl.constexpr, UNROLL: tl.constexpr, EARLY_SCALES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    ACCESS_A: tl.constexpr, ACCESS_B: tl.constexpr, HALVES: tl.constexpr, DEFERRED: tl.constexpr,
    TAIL_M: tl.constexpr, TAIL_N: tl.constexpr, TAIL_K: tl.constexpr, TAIL_STAGES: tl.constexpr,
    TAIL_DEFERRED: tl.constexpr, TAIL_TILES: tl.constexpr,
    GROUP_M: tl.constexpr, FLATTEN: tl.constexpr, SPREAD: tl.constexpr,
    LONG_OFFSETS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    if LONG_OFFSETS:
        stride_a, stride_b = tl.cast(stride_a, tl.int64), tl.cast(stride_b, tl.int64)
        row_stride_a, k_stride_a = tl.cast(row_stride_a, tl.int64), tl.cast(k_stride_a, tl.int64)
        row_stride_b, k_stride_b = tl.cast(row_stride_b, tl.int64), tl.cast(k_stride_b, tl.int64)
        stride_out = tl.cast(stride_out, tl.int64)
    if SPLITS > 1:
        out += tl.program_id(1) * M * stride_out
    program, programs = tl.program_id(0), tl.num_programs(0)
    across = spread_count(M, N, BLOCK_M, BLOCK_N) if SPREAD else tl.cdiv(N, BLOCK_N)
    tiles = tl.cdiv(M, BLOCK_M) * across
    whole = whole_tiles(tiles, programs, TAIL_TILES) if TAIL_TILES else tiles
    # Two loops, because Triton-Ascend 3.2 refuses the `flatten` keyword whatever its value.
    if FLATTEN:
        for tile in tl.range(program, whole, programs, flatten=True):
            m0, n0 = tile_origin(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
            _write_tile(m0, n0, a, b, out_tiles, out, M, N, K, stride_a, stride_b, stride_out,
                        scale_a, scale_b, bias, scale_result, blocks_a, row_stride_a, k_stride_a,
                        blocks_b, row_stride_b, k_stride_b, FORMAT_A, RECIPE_A, LAYOUT_A,
                        FORMAT_B, RECIPE_B, LAYOUT_B, MULTIPLY, PROMOTE_EVERY, SATURATE_AT,
                        SPLITS, SWAP, UNROLL, EARLY_SCALES,
                        BLOCK_M, BLOCK_N, BLOCK_K, STAGES, ACCESS_A, ACCESS_B, HALVES, DEFERRED)
    else:
        for tile in range(program, whole, programs):
            if SPREAD:
                m0, n0, stop = spread_origin(tile, M, N, across, BLOCK_M, GROUP_M)
            else:
                m0, n0 = tile_origin(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
                stop = N
            _write_tile(m0, n0, a, b, out_tiles, out, M, stop, K, stride_a, stride_b, stride_out,
                        scale_a, scale_b, bias, scale_result, blocks_a, row_stride_a, k_stride_a,
                        blocks_b, row_stride_b, k_stride_b, FORMAT_A, RECIPE_A, LAYOUT_A,
                        FORMAT_B, RECIPE_B, LAYOUT_B, MULTIPLY, PROMOTE_EVERY, SATURATE_AT,
                        SPLITS, SWAP, UNROLL, EARLY_SCALES,
                        BLOCK_M, BLOCK_N, BLOCK_K, STAGES, ACCESS_A, ACCESS_B, HALVES, DEFERRED)
    if TAIL_TILES:
        PARTS: tl.constexpr = BLOCK_M * BLOCK_N // (TAIL_M * TAIL_N)
        for part in range(whole * PARTS + program, tiles * PARTS, programs):
            m0, n0 = part_origin(part, M, N, BLOCK_M, BLOCK_N, GROUP_M, TAIL_M, TAIL_N)
            _write_tile(m0, n0, tail_a, tail_b, None, out, M, N, K, stride_a, stride_b, stride_out,
                        scale_a, scale_b, bias, scale_result, blocks_a, row_stride_a, k_stride_a,
                        blocks_b, row_stride_b, k_stride_b, FORMAT_A, RECIPE_A, LAYOUT_A,
                        FORMAT_B, RECIPE_B, LAYOUT_B, MULTIPLY, PROMOTE_EVERY, SATURATE_AT,
                        SPLITS, SWAP, UNROLL, EARLY_SCALES, TAIL_M, TAIL_N, TAIL_K, TAIL_STAGES,
                        "descriptor", "descriptor", 1, TAIL_DEFERRED)


@triton.jit(do_not_specialize=["M"])
def sum_splits_kernel(
    partials: tl.tensor, out: tl.tensor, bias: tl.tensor, scale_result: tl.tensor,
    M: tl.tensor, N: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, SPLITS: tl.constexpr, SATURATE_AT: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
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
        (min(config.max_programs, tile.most(gemm.m, gemm.n)), splits, 1),
        scratch=[sums] * (splits > 1),
        out=sums,
        out_tiles=descriptor(sums, *tile.stored_block) if tile.stores_tiles else None,
        M=gemm.m,
        N=gemm.n,
        K=gemm.k,
        stride_out=run_stride(sums),
        SPLITS=splits,
        FLATTEN=tile.flatten,
        SPREAD=tile.spread,
        LONG_OFFSETS=config.long_offsets,
        **(finish if splits == 1 else dict.fromkeys(finish)),
        **operand_arguments(gemm, config, inputs),
        **_tail_arguments(config, inputs),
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
        **overlap_arguments(config.overlap),
    )
    return [product, total]


def _tail_arguments(config: GemmConfig, inputs: Inputs) -> dict[str, object]:
    tail, switches = config.tail, config.tail_constexprs()
    if tail is None:
        return switches | {"tail_a": None, "tail_b": None}
    width = config.load_width(tail)
    return switches | {
        "tail_a": descriptor(inputs.a.data, tail.m, width),
        "tail_b": descriptor(inputs.b.data, tail.n, width),
    }
