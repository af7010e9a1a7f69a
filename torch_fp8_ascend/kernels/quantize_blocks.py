"""Quantisation in blocks along K. Each scale needs only its own block, so one pass does it all."""

from typing import Any

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import e8m0_halves, narrow
from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.kernels.hints import await_inputs
from torch_fp8_ascend.kernels.launch import Launch, overlap_arguments
from torch_fp8_ascend.kernels.operands import as_stored, run_stride
from torch_fp8_ascend.kernels.quantize import (
    load_rows,
    row_numbers,
    scale_for,
    store_rows,
    to_fp8,
)
from torch_fp8_ascend.kernels.scales import magnitude_bits, saturate
from torch_fp8_ascend.scaling.formats import FORMAT_NAMES, FP8_MAX
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv, needs_long_offsets


# fmt: off
@triton.jit
def _tile(
    tile: tl.tensor, height: tl.tensor, K: tl.tensor, blocks: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, RECIPE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's first row, the end of its matrix in a stack, and its first k."""
    HEIGHT: tl.constexpr = 128 if RECIPE == "128x128" else ROWS
    if RECIPE == "1x32":  # K = 1 is a constant, and Ascend cannot reshape a load of one column
        K = blocks * 32
    across, down = tl.cdiv(K, BLOCK_K), tl.cdiv(height, HEIGHT)
    band = tile // across
    first = band // down * height
    return first + band % down * HEIGHT, first + height, tile % across * BLOCK_K


@triton.jit
def _mx_scale(amax_bits: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The e8m0 code floor(log2(amax)) - floor(log2(LIMIT)) + 127, and the factor for the data."""
    code = tl.maximum((amax_bits >> 23) - (8 if LIMIT == 448 else 15), 0)
    # The code 0 stands for a subnormal fp32, and torchao divides by 2**-126 in its place.
    factor = ((254 - tl.maximum(code, 1)) << 23).to(tl.float32, bitcast=True)
    is_nan = amax_bits > 0x7F800000
    return tl.where(is_nan, 255, code).to(tl.uint8), tl.where(is_nan, 0.0, factor)


@triton.jit(do_not_specialize=["tiles", "height"])
def quantize_blocks_kernel(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor, tiles: tl.tensor, height: tl.tensor,
    K: tl.tensor, stride: tl.tensor, blocks: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr, RECIPE: tl.constexpr,
    SPAN: tl.constexpr, LIMIT: tl.constexpr, BY_FMA: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        m0, M, k0 = _tile(tile, height, K, blocks, ROWS, BLOCK_K, RECIPE)
        m, k = row_numbers(m0, ROWS, LONG_OFFSETS), k0 + tl.arange(0, BLOCK_K)
        values = load_rows(x, m, k, M, K, stride)
        if RECIPE == "128x128":  # where a chip cannot hold a whole block, the rest is read twice
            bits = magnitude_bits(values)
            for below in range(ROWS, 128, ROWS):
                bits = tl.maximum(bits, magnitude_bits(load_rows(x, m + below, k, M, K, stride)))
            s = scale_for(tl.max(tl.max(bits, 1, keep_dims=True), 0, keep_dims=True), LIMIT)
            tl.store(scale + tile + tl.arange(0, 1)[:, None], s)
            if ROWS == 128:
                store_rows(out, to_fp8(values, s, out, LIMIT, BY_FMA), m, k, M, K)
            else:
                for below in range(0, 128, ROWS):
                    part = load_rows(x, m + below, k, M, K, stride)
                    store_rows(out, to_fp8(part, s, out, LIMIT, BY_FMA), m + below, k, M, K)
        else:
            spans = tl.reshape(values, [ROWS * BLOCK_K // SPAN, SPAN])
            largest = tl.max(magnitude_bits(spans), 1)
            if RECIPE == "1x32":
                s, factor = _mx_scale(largest, LIMIT)
                data = narrow(saturate(spans * factor[:, None], LIMIT), out, LIMIT)
            else:
                s = scale_for(largest, LIMIT)
                data = to_fp8(spans, s[:, None], out, LIMIT, BY_FMA)
            block = k0 // SPAN + tl.arange(0, BLOCK_K // SPAN)
            store_rows(scale, tl.reshape(s, [ROWS, BLOCK_K // SPAN]), m, block, M, blocks)
            store_rows(out, tl.reshape(data, [ROWS, BLOCK_K]), m, k, M, K)


@triton.jit(do_not_specialize=["tiles", "height"])
def dequantize_blocks_kernel(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor, tiles: tl.tensor, height: tl.tensor,
    K: tl.tensor, stride: tl.tensor, blocks: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr, RECIPE: tl.constexpr,
    SPAN: tl.constexpr, FORMAT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:
    await_inputs(OVERLAP)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        m0, M, k0 = _tile(tile, height, K, blocks, ROWS, BLOCK_K, RECIPE)
        k = k0 + tl.arange(0, BLOCK_K)
        for below in range(0, 128 if RECIPE == "128x128" else ROWS, ROWS):
            m = row_numbers(m0 + below, ROWS, LONG_OFFSETS)
            values = load_rows(x, m, k, M, K, stride, FORMAT)
            if RECIPE == "128x128":
                values *= tl.load(scale + tile)
            else:
                block = k0 // SPAN + tl.arange(0, BLOCK_K // SPAN)[None, :]
                mask = (m[:, None] < M) & (block < blocks)
                s = tl.load(scale + m[:, None] * blocks + block, mask, 0)
                s = tl.reshape(s, [ROWS * BLOCK_K // SPAN])
                spans = tl.reshape(values, [ROWS * BLOCK_K // SPAN, SPAN])
                if RECIPE == "1x32":
                    upper, lower = e8m0_halves(s)
                    spans = spans * upper[:, None] * lower[:, None]
                else:
                    spans *= s[:, None]
                values = tl.reshape(spans, [ROWS, BLOCK_K])
            store_rows(out, values.to(out.dtype.element_ty), m, k, M, K)
# fmt: on


def block_launches(
    config: RowConfig, recipe: Recipe, x: torch.Tensor, out: torch.Tensor, scale: torch.Tensor
) -> list[Launch]:
    """Quantises if `out` is FP8, and otherwise dequantises. `x` is `out`'s shape as a matrix."""
    m, k = x.shape
    height, tile_height = (
        (out.shape[-2], 128) if recipe is Recipe.BLOCK_128X128 else (m, config.rows)
    )
    tiles = m // height * cdiv(height, tile_height) * cdiv(k, config.k)
    kernel = dequantize_blocks_kernel
    cast: dict[str, Any] = {"FORMAT": FORMAT_NAMES.get(x.dtype)}
    if out.dtype in FP8_MAX:
        kernel = quantize_blocks_kernel
        cast = {"LIMIT": FP8_MAX[out.dtype], "BY_FMA": config.divide_by_fma}
    launch = Launch(
        kernel,
        (min(tiles, config.max_programs), 1, 1),
        x=as_stored(x, config.as_bytes),
        out=as_stored(out, config.as_bytes),
        scale=as_stored(scale, as_bytes=True),
        tiles=tiles,
        height=height,
        K=k,
        stride=run_stride(x),
        blocks=scale.numel() // m,
        ROWS=config.rows,
        BLOCK_K=config.k,
        LONG_OFFSETS=needs_long_offsets(x),
        RECIPE=recipe.value,
        SPAN=recipe.span,
        num_warps=config.num_warps,
        **cast | overlap_arguments(config.overlap),
    )
    return [launch]
