"""Quantisation in blocks along K. Each scale needs only its own block, so one pass does it all."""

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import e8m0_halves
from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.kernels.quantize import (
    load_rows,
    row_numbers,
    scale_for,
    store_rows,
    to_fp8,
)
from torch_fp8_ascend.kernels.scales import magnitude_bits, saturate
from torch_fp8_ascend.scaling.formats import FP8_MAX
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv, needs_long_offsets


# fmt: off
@triton.jit
def _tile(
    tile: tl.tensor, height: tl.tensor, K: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A tile's rows, the end of its matrix, and its first k.

    A tile never crosses from one matrix of a stack into the next.
    """
    across, down = tl.cdiv(K, BLOCK_K), tl.cdiv(height, ROWS)
    band = tile // across
    first = band // down * height
    m = row_numbers(first + band % down * ROWS, ROWS, LONG_OFFSETS)
    return m, first + height, tile % across * BLOCK_K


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
    SPAN: tl.constexpr, LIMIT: tl.constexpr, BY_FMA: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        m, M, k0 = _tile(tile, height, K, ROWS, BLOCK_K, LONG_OFFSETS)
        k = k0 + tl.arange(0, BLOCK_K)
        values = load_rows(x, m, k, M, K, stride)
        if RECIPE == "128x128":
            largest = tl.max(tl.max(magnitude_bits(values), 1, keep_dims=True), 0, keep_dims=True)
            s = scale_for(largest, LIMIT)
            tl.store(scale + tile + tl.arange(0, 1)[:, None], s)
            data = to_fp8(values, s, out, LIMIT, BY_FMA)
        else:
            values = tl.reshape(values, [ROWS * BLOCK_K // SPAN, SPAN])
            largest = tl.max(magnitude_bits(values), 1)
            if RECIPE == "1x32":
                s, factor = _mx_scale(largest, LIMIT)
                data = saturate(values * factor[:, None], LIMIT).to(out.dtype.element_ty)
            else:
                s = scale_for(largest, LIMIT)
                data = to_fp8(values, s[:, None], out, LIMIT, BY_FMA)
            block = k0 // SPAN + tl.arange(0, BLOCK_K // SPAN)
            store_rows(scale, tl.reshape(s, [ROWS, BLOCK_K // SPAN]), m, block, M, blocks)
            data = tl.reshape(data, [ROWS, BLOCK_K])
        store_rows(out, data, m, k, M, K)


@triton.jit(do_not_specialize=["tiles", "height"])
def dequantize_blocks_kernel(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor, tiles: tl.tensor, height: tl.tensor,
    K: tl.tensor, stride: tl.tensor, blocks: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr, RECIPE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        m, M, k0 = _tile(tile, height, K, ROWS, BLOCK_K, LONG_OFFSETS)
        k = k0 + tl.arange(0, BLOCK_K)
        values = load_rows(x, m, k, M, K, stride)
        if RECIPE == "128x128":
            values *= tl.load(scale + tile)
        else:
            block = k0 // SPAN + tl.arange(0, BLOCK_K // SPAN)[None, :]
            s = tl.load(scale + m[:, None] * blocks + block, (m[:, None] < M) & (block < blocks), 0)
            s = tl.reshape(s, [ROWS * BLOCK_K // SPAN])
            values = tl.reshape(values, [ROWS * BLOCK_K // SPAN, SPAN])
            if RECIPE == "1x32":
                upper, lower = e8m0_halves(s)
                values = values * upper[:, None] * lower[:, None]
            else:
                values *= s[:, None]
            values = tl.reshape(values, [ROWS, BLOCK_K])
        store_rows(out, values.to(out.dtype.element_ty), m, k, M, K)
# fmt: on


def launch_over_blocks(
    config: RowConfig, recipe: Recipe, x: torch.Tensor, out: torch.Tensor, scale: torch.Tensor
) -> None:
    """Quantises if `out` is FP8, and otherwise dequantises. `x` is `out`'s shape as a matrix."""
    m, k = x.shape
    height = out.shape[-2] if recipe is Recipe.BLOCK_128X128 else m
    tiles = m // height * cdiv(height, config.rows) * cdiv(k, config.k)
    kernel, cast = dequantize_blocks_kernel, {}
    if out.dtype in FP8_MAX:
        kernel = quantize_blocks_kernel
        cast = {"LIMIT": FP8_MAX[out.dtype], "BY_FMA": config.divide_by_fma}
    kernel[(min(tiles, config.max_programs),)](
        x=x,
        out=out,
        scale=scale.view(torch.uint8) if scale.itemsize == 1 else scale,
        tiles=tiles,
        height=height,
        K=k,
        stride=max(x.stride(0), k),
        blocks=scale.numel() // m,
        ROWS=config.rows,
        BLOCK_K=config.k,
        LONG_OFFSETS=needs_long_offsets(x),
        RECIPE=recipe.value,
        SPAN=recipe.span,
        num_warps=config.num_warps,
        **cast,
    )
