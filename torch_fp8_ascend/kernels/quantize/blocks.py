"""Quantisation in blocks along K. Each scale needs only its own block, so one pass does it all."""

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import e8m0_halves
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.quantize.formula import (
    magnitude_bits,
    quantize_spans,
    scale_for,
    to_fp8,
)
from torch_fp8_ascend.kernels.quantize.rows import RowBuilder, load_rows, row_numbers, store_rows
from torch_fp8_ascend.scaling.formats import FP8_MAX, as_bytes
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv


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


@triton.jit(do_not_specialize=["tiles", "height"])
def quantize_blocks_kernel(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor, tiles: tl.tensor, height: tl.tensor,
    K: tl.tensor, stride: tl.tensor, blocks: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr, RECIPE: tl.constexpr,
    SPAN: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        m0, M, k0 = _tile(tile, height, K, blocks, ROWS=ROWS, BLOCK_K=BLOCK_K, RECIPE=RECIPE)
        m, k = row_numbers(m0, ROWS=ROWS, LONG_OFFSETS=LONG_OFFSETS), k0 + tl.arange(0, BLOCK_K)
        values = load_rows(x, m, k, M, K, stride)
        if RECIPE == "128x128":  # where a chip cannot hold a whole block, the rest is read twice
            bits = magnitude_bits(values)
            for below in range(ROWS, 128, ROWS):
                bits = tl.maximum(bits, magnitude_bits(load_rows(x, m + below, k, M, K, stride)))
            s = scale_for(tl.max(tl.max(bits, 1, keep_dims=True), 0, keep_dims=True), LIMIT=LIMIT)
            tl.store(scale + tile + tl.arange(0, 1)[:, None], s)
            if ROWS == 128:
                store_rows(out, to_fp8(values, s, out, LIMIT=LIMIT), m, k, M, K)
            else:
                for below in range(0, 128, ROWS):
                    part = load_rows(x, m + below, k, M, K, stride)
                    store_rows(out, to_fp8(part, s, out, LIMIT=LIMIT), m + below, k, M, K)
        else:
            data, s = quantize_spans(values, out, SPAN=SPAN, LIMIT=LIMIT)
            store_rows(scale, s, m, k0 // SPAN + tl.arange(0, BLOCK_K // SPAN), M, blocks)
            store_rows(out, data, m, k, M, K)


@triton.jit(do_not_specialize=["tiles", "height"])
def dequantize_blocks_kernel(
    x: tl.tensor, out: tl.tensor, scale: tl.tensor, tiles: tl.tensor, height: tl.tensor,
    K: tl.tensor, stride: tl.tensor, blocks: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LONG_OFFSETS: tl.constexpr, RECIPE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        m0, M, k0 = _tile(tile, height, K, blocks, ROWS=ROWS, BLOCK_K=BLOCK_K, RECIPE=RECIPE)
        k = k0 + tl.arange(0, BLOCK_K)
        for below in range(0, 128 if RECIPE == "128x128" else ROWS, ROWS):
            m = row_numbers(m0 + below, ROWS=ROWS, LONG_OFFSETS=LONG_OFFSETS)
            values = load_rows(x, m, k, M, K, stride)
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


def block_launches(rows: RowBuilder, out: torch.Tensor, scale: torch.Tensor) -> list[Launch]:
    """Quantises if `out` is FP8, and otherwise dequantises. `x` is `out`'s shape as a matrix."""
    config, recipe, (m, k) = rows.config, rows.recipe, rows.x.shape
    height, step = (out.shape[-2], 128) if recipe is Recipe.BLOCK_128X128 else (m, config.rows)
    tiles = m // height * cdiv(height, step) * cdiv(k, config.k)
    limit = {"LIMIT": FP8_MAX[out.dtype]} if out.dtype in FP8_MAX else {}
    launch = rows.launch(
        quantize_blocks_kernel if limit else dequantize_blocks_kernel,
        (min(tiles, config.max_programs), 1, 1),
        out=out,
        scale=as_bytes(scale),
        tiles=tiles,
        height=height,
        blocks=scale.numel() // m,
        ROWS=config.rows,
        BLOCK_K=config.k,
        RECIPE=recipe.value,
        SPAN=recipe.span,
        **limit,
    )
    return [launch]
