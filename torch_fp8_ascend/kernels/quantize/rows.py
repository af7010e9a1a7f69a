"""Conversions with one scale for a tensor, or one for each row."""

from typing import Any

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.assembly import Function, assemble
from torch_fp8_ascend.kernels.codecs import decoder
from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.kernels.gemm.scales import along, load_row_scales, load_tensor_scale
from torch_fp8_ascend.kernels.launch import Grid, Launch
from torch_fp8_ascend.kernels.quantize.formula import (
    largest_partial,
    magnitude_bits,
    mx_scale_by_bits,
    mx_scale_for,
    scale_for,
    to_fp8,
)
from torch_fp8_ascend.kernels.slots import DECODE_A, SCALE_A
from torch_fp8_ascend.scaling.formats import FP8_MAX, as_bytes
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import needs_long_offsets, outer_stride


@triton.jit
def load_rows(
    x: tl.tensor, m: tl.tensor, k: tl.tensor, M: tl.tensor, K: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    mask = (m[:, None] < M) & (k[None, :] < K)
    return DECODE_A(tl.load(x + m[:, None] * stride + k[None, :], mask, 0.0)).to(tl.float32)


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
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr,
) -> None:
    largest = tl.zeros((ROWS, BLOCK_K), tl.int32)
    for m0 in range(tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS):
        m = row_numbers(m0, ROWS=ROWS, LONG_OFFSETS=LONG_OFFSETS)
        for k0 in range(0, K, BLOCK_K):
            values = load_rows(x, m, k0 + tl.arange(0, BLOCK_K), M, K, stride)
            largest = tl.maximum(largest, magnitude_bits(values))
    tl.store(partials + tl.program_id(0), tl.max(largest))


@triton.jit(do_not_specialize=["M", "partial_count"])
def quantize_tensor_kernel(
    x: tl.tensor, data: tl.tensor, scale: tl.tensor, partials: tl.tensor, partial_count: tl.tensor,
    M: tl.tensor, K: tl.tensor, stride: tl.tensor, ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
    LONG_OFFSETS: tl.constexpr, PARTIALS: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    s = scale_for(largest_partial(partials, partial_count, BLOCK=PARTIALS), LIMIT=LIMIT)
    if tl.program_id(0) == 0:
        tl.store(scale + tl.arange(0, 1)[:, None], s)
    for m0 in range(tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS):
        m = row_numbers(m0, ROWS=ROWS, LONG_OFFSETS=LONG_OFFSETS)
        for k0 in range(0, K, BLOCK_K):
            k = k0 + tl.arange(0, BLOCK_K)
            values = load_rows(x, m, k, M, K, stride)
            store_rows(data, to_fp8(values, s, data, LIMIT=LIMIT), m, k, M, K)


@triton.jit(do_not_specialize=["M"])
def quantize_rows_kernel(
    x: tl.tensor, data: tl.tensor, scale: tl.tensor, M: tl.tensor, K: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr,
    WHOLE_ROW: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    k = tl.arange(0, BLOCK_K)
    for m0 in range(tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS):
        m = row_numbers(m0, ROWS=ROWS, LONG_OFFSETS=LONG_OFFSETS)
        if WHOLE_ROW:
            values = load_rows(x, m, k, M, K, stride)
            s = scale_for(tl.max(magnitude_bits(values), 1), LIMIT=LIMIT)
            store_rows(data, to_fp8(values, s[:, None], data, LIMIT=LIMIT), m, k, M, K)
        else:
            largest = tl.zeros((ROWS, BLOCK_K), tl.int32)
            for k0 in range(0, K, BLOCK_K):
                largest = tl.maximum(largest, magnitude_bits(load_rows(x, m, k0 + k, M, K, stride)))
            s = scale_for(tl.max(largest, 1), LIMIT=LIMIT)
            for k0 in range(0, K, BLOCK_K):
                block = load_rows(x, m, k0 + k, M, K, stride)
                cast = to_fp8(block, s[:, None], data, LIMIT=LIMIT)
                store_rows(data, cast, m, k0 + k, M, K)
        tl.store(scale + m, s, m < M)


@triton.jit(do_not_specialize=["M"])
def rescale_kernel(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor, M: tl.tensor, K: tl.tensor, stride: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    """With a given scale: into FP8 if there is a LIMIT, and otherwise out of it."""
    for m0 in range(tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS):
        m = row_numbers(m0, ROWS=ROWS, LONG_OFFSETS=LONG_OFFSETS)
        s = along(SCALE_A(scale, m0, M, ROWS=ROWS), AXIS=0)
        for k0 in range(0, K, BLOCK_K):
            k = k0 + tl.arange(0, BLOCK_K)
            values = load_rows(x, m, k, M, K, stride)
            if LIMIT is None:
                result = (values * s).to(out.dtype.element_ty)
            else:
                result = to_fp8(values, s + tl.zeros((1, 1), tl.float32), out, LIMIT=LIMIT)
            store_rows(out, result, m, k, M, K)
# fmt: on


class RowBuilder:
    """Makes the launches of one conversion of `x`, a matrix of contiguous rows."""

    def __init__(
        self, config: RowConfig, recipe: Recipe, x: torch.Tensor, divide: Function
    ) -> None:
        self.config, self.recipe, self.x = config, recipe, x
        self.parts = {
            "DECODE_A": decoder(x.dtype, config.emulated),
            "SCALE_A": load_row_scales if recipe is Recipe.ROWWISE else load_tensor_scale,
            "DIVIDE": divide,
            "MX_SCALE": mx_scale_by_bits if config.slow_where else mx_scale_for,
        }

    def launch(self, kernel: Function, grid: Grid, *scratch: Any, **arguments: Any) -> Launch:
        """A kernel that reads `x`."""
        x = self.x
        arguments |= {"x": x, "K": x.shape[1], "stride": outer_stride(x)}
        if self.config.emulated:
            arguments |= {k: as_bytes(v) for k, v in arguments.items() if torch.is_tensor(v)}
        kernel, long_offsets = assemble(kernel, **self.parts), needs_long_offsets(x)
        return Launch(kernel, grid, scratch, LONG_OFFSETS=long_offsets, **arguments)

    def over_rows(self, kernel: Function, *scratch: Any, **arguments: Any) -> Launch:
        config, m = self.config, len(self.x)
        arguments |= {"M": m, "ROWS": config.rows, "BLOCK_K": config.k}
        return self.launch(kernel, (config.programs(m), 1, 1), *scratch, **arguments)

    def partial_amax(self) -> Launch:
        partials = self.x.new_empty(self.config.programs(len(self.x)), dtype=torch.int32)
        return self.over_rows(partial_amax_kernel, partials, partials=partials)


def quantize_launches(rows: RowBuilder, data: torch.Tensor, scale: torch.Tensor) -> list[Launch]:
    shared = {"data": data, "scale": scale, "LIMIT": FP8_MAX[data.dtype]}
    if rows.recipe is Recipe.ROWWISE:
        return [rows.over_rows(quantize_rows_kernel, WHOLE_ROW=rows.config.whole_row, **shared)]
    scan = rows.partial_amax()
    shared |= {"partials": scan.scratch[0], "partial_count": len(scan.scratch[0])}
    most = triton.next_power_of_2(rows.config.max_programs)
    return [scan, rows.over_rows(quantize_tensor_kernel, PARTIALS=most, **shared)]


def rescale_launches(rows: RowBuilder, out: torch.Tensor, scale: torch.Tensor) -> list[Launch]:
    return [rows.over_rows(rescale_kernel, out=out, scale=scale, LIMIT=FP8_MAX.get(out.dtype))]
