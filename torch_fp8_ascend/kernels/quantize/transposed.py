"""Quantises a matrix and its transpose together, reading it once for maxima and once to cast."""

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.gemm.scales import along
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.quantize.formula import magnitude_bits, scale_for, to_fp8
from torch_fp8_ascend.kernels.quantize.rows import RowBuilder, load_rows, row_numbers, store_rows
from torch_fp8_ascend.kernels.slots import SCALE_A
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv


# fmt: off
@triton.jit
def tile_amax_kernel(
    x: tl.tensor, row_partials: tl.tensor, column_partials: tl.tensor,
    M: tl.tensor, K: tl.tensor, stride: tl.tensor, SIDE: tl.constexpr, LONG_OFFSETS: tl.constexpr,
) -> None:
    across = tl.cdiv(K, SIDE)
    for tile in range(tl.program_id(0), tl.cdiv(M, SIDE) * across, tl.num_programs(0)):
        m = row_numbers(tile // across * SIDE, ROWS=SIDE, LONG_OFFSETS=LONG_OFFSETS)
        k = row_numbers(tile % across * SIDE, ROWS=SIDE, LONG_OFFSETS=LONG_OFFSETS)
        bits = magnitude_bits(load_rows(x, m, k, M, K, stride))
        tl.store(row_partials + tile % across * M + m, tl.max(bits, 1), m < M)
        tl.store(column_partials + tile // across * K + k, tl.max(bits, 0), k < K)


@triton.jit
def scales_kernel(
    partials: tl.tensor, scale: tl.tensor, parts: tl.tensor, count: tl.tensor,
    SIDE: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    for first in range(tl.program_id(0) * SIDE, count, tl.num_programs(0) * SIDE):
        index = first + tl.arange(0, SIDE)
        largest = tl.zeros((SIDE, SIDE), tl.int32)
        for part0 in range(0, parts, SIDE):
            part = part0 + tl.arange(0, SIDE)[:, None]
            mask = (part < parts) & (index[None, :] < count)
            found = tl.load(partials + part * count + index[None, :], mask, 0)
            largest = tl.maximum(largest, found)
        tl.store(scale + index, scale_for(tl.max(largest, 0), LIMIT=LIMIT), index < count)


@triton.jit
def cast_both_kernel(
    x: tl.tensor, data: tl.tensor, scale: tl.tensor, data_t: tl.tensor, scale_t: tl.tensor,
    M: tl.tensor, K: tl.tensor, stride: tl.tensor, SIDE: tl.constexpr, LONG_OFFSETS: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    across = tl.cdiv(K, SIDE)
    for tile in range(tl.program_id(0), tl.cdiv(M, SIDE) * across, tl.num_programs(0)):
        m = row_numbers(tile // across * SIDE, ROWS=SIDE, LONG_OFFSETS=LONG_OFFSETS)
        k = row_numbers(tile % across * SIDE, ROWS=SIDE, LONG_OFFSETS=LONG_OFFSETS)
        values = load_rows(x, m, k, M, K, stride)
        by_row = SCALE_A(scale, tile // across * SIDE, M, ROWS=SIDE)
        cast = to_fp8(values, along(by_row, AXIS=0), data, LIMIT=LIMIT)
        store_rows(data, cast, m, k, M, K)
        # Even with one scale for both: Triton 3.6 garbles bytes that it both stores and transposes.
        by_column = SCALE_A(scale_t, tile % across * SIDE, K, ROWS=SIDE)
        cast = to_fp8(values, along(by_column, AXIS=1), data, LIMIT=LIMIT)
        store_rows(data_t, tl.trans(cast), k, m, K, M)
# fmt: on


def transposing_launches(rows: RowBuilder, *outputs: torch.Tensor) -> list[Launch]:
    """`outputs` are contiguous: data, scale, and the same two for the transpose."""
    config, x, named = rows.config, rows.x, ("data", "scale", "data_t", "scale_t")
    (m, k), limit = x.shape, FP8_MAX[outputs[0].dtype]
    side = 32 if config.emulated else 64  # of a square tile, in whole 32-byte blocks of FP8
    grid = min(config.max_programs, cdiv(m, side) * cdiv(k, side)), 1, 1
    if rows.recipe is Recipe.TENSORWISE:
        scan = rows.partial_amax()
        by_row = by_column = scan.scratch[0]
    else:
        by_row = x.new_empty((cdiv(k, side), m), dtype=torch.int32)
        by_column = x.new_empty((cdiv(m, side), k), dtype=torch.int32)
        both = {"row_partials": by_row, "column_partials": by_column}
        scan = rows.launch(tile_amax_kernel, grid, *both.values(), M=m, SIDE=side, **both)
    reductions = [
        Launch(
            scales_kernel,
            (min(config.max_programs, cdiv(scales.numel(), side)), 1, 1),
            partials=partials,
            scale=scales,
            parts=len(partials),
            count=scales.numel(),
            SIDE=side,
            LIMIT=limit,
        )
        for partials, scales in zip((by_row, by_column), outputs[1::2], strict=True)
    ]
    arguments = dict(zip(named, outputs, strict=True), M=m, SIDE=side)
    return [scan, *reductions, rows.launch(cast_both_kernel, grid, LIMIT=limit, **arguments)]
