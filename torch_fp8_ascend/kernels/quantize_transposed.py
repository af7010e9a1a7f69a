"""Quantises a matrix and its transpose together, reading it once for maxima and once to cast."""

from typing import Any

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.operands import as_stored, run_stride
from torch_fp8_ascend.kernels.quantize import (
    load_rows,
    partial_amax_launch,
    row_numbers,
    scale_for,
    store_rows,
    to_fp8,
)
from torch_fp8_ascend.kernels.scales import load_scale, magnitude_bits
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv, needs_long_offsets


# fmt: off
@triton.jit
def tile_amax_kernel(
    x: tl.tensor, row_partials: tl.tensor, column_partials: tl.tensor,
    M: tl.tensor, K: tl.tensor, stride: tl.tensor, SIDE: tl.constexpr, LONG_OFFSETS: tl.constexpr,
) -> None:
    across = tl.cdiv(K, SIDE)
    for tile in range(tl.program_id(0), tl.cdiv(M, SIDE) * across, tl.num_programs(0)):
        m = row_numbers(tile // across * SIDE, SIDE, LONG_OFFSETS)
        k = row_numbers(tile % across * SIDE, SIDE, LONG_OFFSETS)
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
        tl.store(scale + index, scale_for(tl.max(largest, 0), LIMIT), index < count)


@triton.jit
def cast_both_kernel(
    x: tl.tensor, data: tl.tensor, scale: tl.tensor, data_t: tl.tensor, scale_t: tl.tensor,
    M: tl.tensor, K: tl.tensor, stride: tl.tensor, SIDE: tl.constexpr, LONG_OFFSETS: tl.constexpr,
    RECIPE: tl.constexpr, LIMIT: tl.constexpr, BY_FMA: tl.constexpr,
) -> None:
    across = tl.cdiv(K, SIDE)
    for tile in range(tl.program_id(0), tl.cdiv(M, SIDE) * across, tl.num_programs(0)):
        m = row_numbers(tile // across * SIDE, SIDE, LONG_OFFSETS)
        k = row_numbers(tile % across * SIDE, SIDE, LONG_OFFSETS)
        values = load_rows(x, m, k, M, K, stride)
        cast = to_fp8(values, load_scale(scale, m, M, RECIPE, 1), data, LIMIT, BY_FMA)
        store_rows(data, cast, m, k, M, K)
        if RECIPE == "rowwise":
            cast = to_fp8(values, load_scale(scale_t, k, K, RECIPE, 0), data, LIMIT, BY_FMA)
        store_rows(data_t, tl.trans(cast), k, m, K, M)
# fmt: on


def transposing_launches(
    config: RowConfig, recipe: Recipe, x: torch.Tensor, *outputs: torch.Tensor
) -> list[Launch]:
    """`outputs` are contiguous: data, scale, and the same two for the transpose."""
    data, scale, data_t, scale_t = outputs
    (m, k), limit = x.shape, FP8_MAX[data.dtype]
    side = 32 if config.as_bytes else 64  # of a square tile, in whole 32-byte blocks of FP8
    grid = min(config.max_programs, cdiv(m, side) * cdiv(k, side)), 1, 1
    matrix: dict[str, Any] = {"x": x, "M": m, "K": k, "stride": run_stride(x), "SIDE": side}
    matrix["LONG_OFFSETS"] = needs_long_offsets(x)
    if recipe is Recipe.TENSORWISE:
        scan = partial_amax_launch(config, x)
        by_row = by_column = scan.scratch[0]
    else:
        by_row = x.new_empty((cdiv(k, side), m), dtype=torch.int32)
        by_column = x.new_empty((cdiv(m, side), k), dtype=torch.int32)
        both = by_row, by_column
        scan = Launch(
            tile_amax_kernel, grid, both, row_partials=by_row, column_partials=by_column, **matrix
        )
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
        for partials, scales in ((by_row, scale), (by_column, scale_t))
    ]
    cast = Launch(
        cast_both_kernel,
        grid,
        data=as_stored(data, config.as_bytes),
        scale=scale,
        data_t=as_stored(data_t, config.as_bytes),
        scale_t=scale_t,
        RECIPE=recipe.value,
        LIMIT=limit,
        BY_FMA=config.divide_by_fma,
        **matrix,
    )
    return [scan, *reductions, cast]
