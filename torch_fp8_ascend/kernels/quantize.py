"""Dynamic quantisation: scale = max(amax / FP8_MAX, TINY), data = fp8(x / scale), all in fp32."""

from typing import Any

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import decode, narrow
from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.kernels.hints import await_inputs
from torch_fp8_ascend.kernels.launch import Launch, overlap_arguments
from torch_fp8_ascend.kernels.operands import as_stored, run_stride
from torch_fp8_ascend.kernels.scales import (
    divide_by_scale,
    largest_partial,
    load_scale,
    magnitude_bits,
    saturate,
)
from torch_fp8_ascend.scaling.formats import FORMAT_NAMES, FP8_MAX, SMALLEST_SCALE
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import needs_long_offsets

TINY = tl.constexpr(SMALLEST_SCALE)


@triton.jit
def scale_for(amax_bits: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    scale = tl.div_rn(amax_bits.to(tl.float32, bitcast=True), LIMIT)
    return tl.where(scale < TINY, TINY, scale)


@triton.jit
def to_fp8(
    x: tl.tensor, scale: tl.tensor, data: tl.tensor, LIMIT: tl.constexpr, BY_FMA: tl.constexpr
) -> tl.tensor:
    """For a scale that comes from the amax of x."""
    return narrow(saturate(divide_by_scale(x, scale, BY_FMA, True), LIMIT), data, LIMIT)


@triton.jit
def load_rows(
    x: tl.tensor,
    m: tl.tensor,
    k: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    stride: tl.tensor,
    FORMAT: tl.constexpr = None,
) -> tl.tensor:
    mask = (m[:, None] < M) & (k[None, :] < K)
    values = tl.load(x + m[:, None] * stride + k[None, :], mask, 0.0)
    if values.dtype == tl.uint8:
        values = decode(values, FORMAT)
    return values.to(tl.float32)


@triton.jit
def store_rows(
    out: tl.tensor, values: tl.tensor, m: tl.tensor, k: tl.tensor, M: tl.tensor, K: tl.tensor
) -> None:
    tl.store(out + m[:, None] * K + k[None, :], values, (m[:, None] < M) & (k[None, :] < K))


@triton.jit
def row_numbers(first: tl.tensor, ROWS: tl.constexpr, LONG_OFFSETS: tl.constexpr) -> tl.tensor:
    if LONG_OFFSETS:
        first = tl.cast(first, tl.int64)
    return first + tl.arange(0, ROWS)


# fmt: off
@triton.jit(do_not_specialize=["M"])
def partial_amax_kernel(
    x: tl.tensor, partials: tl.tensor, M: tl.tensor, K: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    largest = tl.zeros((ROWS, BLOCK_K), tl.int32)
    for m0 in range(tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS):
        m = row_numbers(m0, ROWS, LONG_OFFSETS)
        for k0 in range(0, K, BLOCK_K):
            values = load_rows(x, m, k0 + tl.arange(0, BLOCK_K), M, K, stride)
            largest = tl.maximum(largest, magnitude_bits(values))
    tl.store(partials + tl.program_id(0), tl.max(largest))


@triton.jit(do_not_specialize=["M", "partial_count"])
def quantize_tensor_kernel(
    x: tl.tensor, data: tl.tensor, scale: tl.tensor, partials: tl.tensor, partial_count: tl.tensor,
    M: tl.tensor, K: tl.tensor, stride: tl.tensor, ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
    LONG_OFFSETS: tl.constexpr, PARTIALS: tl.constexpr, LIMIT: tl.constexpr,
    BY_FMA: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    s = scale_for(largest_partial(partials, partial_count, PARTIALS), LIMIT)
    if tl.program_id(0) == 0:
        tl.store(scale + tl.arange(0, 1)[:, None], s)
    for m0 in range(tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS):
        m = row_numbers(m0, ROWS, LONG_OFFSETS)
        for k0 in range(0, K, BLOCK_K):
            k = k0 + tl.arange(0, BLOCK_K)
            values = load_rows(x, m, k, M, K, stride)
            store_rows(data, to_fp8(values, s, data, LIMIT, BY_FMA), m, k, M, K)


@triton.jit(do_not_specialize=["M"])
def quantize_rows_kernel(
    x: tl.tensor, data: tl.tensor, scale: tl.tensor, M: tl.tensor, K: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr,
    WHOLE_ROW: tl.constexpr, LIMIT: tl.constexpr, BY_FMA: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    k = tl.arange(0, BLOCK_K)
    for m0 in range(tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS):
        m = row_numbers(m0, ROWS, LONG_OFFSETS)
        if WHOLE_ROW:
            values = load_rows(x, m, k, M, K, stride)
            s = scale_for(tl.max(magnitude_bits(values), 1), LIMIT)
            store_rows(data, to_fp8(values, s[:, None], data, LIMIT, BY_FMA), m, k, M, K)
        else:
            largest = tl.zeros((ROWS, BLOCK_K), tl.int32)
            for k0 in range(0, K, BLOCK_K):
                largest = tl.maximum(largest, magnitude_bits(load_rows(x, m, k0 + k, M, K, stride)))
            s = scale_for(tl.max(largest, 1), LIMIT)
            for k0 in range(0, K, BLOCK_K):
                block = load_rows(x, m, k0 + k, M, K, stride)
                cast = to_fp8(block, s[:, None], data, LIMIT, BY_FMA)
                store_rows(data, cast, m, k0 + k, M, K)
        tl.store(scale + m, s, m < M)


@triton.jit(do_not_specialize=["M"])
def rescale_kernel(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor, M: tl.tensor, K: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr, RECIPE: tl.constexpr,
    FORMAT: tl.constexpr, LIMIT: tl.constexpr, BY_FMA: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    """With a given scale: into FP8 if there is a LIMIT, and otherwise out of it."""
    await_inputs(OVERLAP)
    for m0 in range(tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS):
        m = row_numbers(m0, ROWS, LONG_OFFSETS)
        s = load_scale(scale, m, M, RECIPE, 1)
        for k0 in range(0, K, BLOCK_K):
            k = k0 + tl.arange(0, BLOCK_K)
            values = load_rows(x, m, k, M, K, stride, FORMAT)
            if LIMIT is None:
                result = (values * s).to(out.dtype.element_ty)
            else:
                quotient = divide_by_scale(values, s + tl.zeros((1, 1), tl.float32), BY_FMA)
                result = narrow(saturate(quotient, LIMIT), out, LIMIT)
            store_rows(out, result, m, k, M, K)
# fmt: on


def _over_rows(
    kernel: triton.JITFunction, config: RowConfig, x: torch.Tensor, **arguments: Any
) -> Launch:
    m, k = x.shape
    return Launch(
        kernel,
        (config.programs(m), 1, 1),
        x=as_stored(x, config.as_bytes),
        M=m,
        K=k,
        stride=run_stride(x),
        ROWS=config.rows,
        BLOCK_K=config.k,
        LONG_OFFSETS=needs_long_offsets(x),
        num_warps=config.num_warps,
        **arguments | overlap_arguments(config.overlap),
    )


def partial_amax_launch(config: RowConfig, x: torch.Tensor) -> Launch:
    partials = x.new_empty(config.programs(len(x)), dtype=torch.int32)
    return _over_rows(partial_amax_kernel, config, x, scratch=[partials], partials=partials)


def quantize_launches(
    config: RowConfig, recipe: Recipe, x: torch.Tensor, data: torch.Tensor, scale: torch.Tensor
) -> list[Launch]:
    """`x` is a matrix of contiguous rows; `data` and `scale` are contiguous."""
    shared = {
        "data": as_stored(data, config.as_bytes),
        "scale": scale,
        "LIMIT": FP8_MAX[data.dtype],
        "BY_FMA": config.divide_by_fma,
    }
    if recipe is Recipe.ROWWISE:
        return [_over_rows(quantize_rows_kernel, config, x, WHOLE_ROW=config.whole_row, **shared)]
    scan = partial_amax_launch(config, x)
    cast = _over_rows(
        quantize_tensor_kernel,
        config,
        x,
        partials=scan.scratch[0],
        partial_count=len(scan.scratch[0]),
        PARTIALS=triton.next_power_of_2(config.max_programs),
        **shared,
    )
    return [scan, cast]


def rescale_launches(
    config: RowConfig, recipe: Recipe, x: torch.Tensor, out: torch.Tensor, scale: torch.Tensor
) -> list[Launch]:
    launch = _over_rows(
        rescale_kernel,
        config,
        x,
        out=as_stored(out, config.as_bytes),
        scale=scale,
        RECIPE=recipe.value,
        FORMAT=FORMAT_NAMES.get(x.dtype),
        LIMIT=FP8_MAX.get(out.dtype),
        BY_FMA=config.divide_by_fma,
    )
    return [launch]
