"""The experts' GEMMs in fp32, on weights that are dequantised block by block.

A gradient sums along a weight's rows, where each row may have its own scale. So these loops scale
the weight, and not the product. A block's columns must lie under one scale.
"""

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.assembly import assemble
from torch_fp8_ascend.kernels.codecs import decoder, e8m0_halves
from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.kernels.experts.scheduler import experts_mm_kernel
from torch_fp8_ascend.kernels.gemm import epilogues, operands, scales
from torch_fp8_ascend.kernels.gemm.operands import load_k_major
from torch_fp8_ascend.kernels.gemm.scales import along
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.kernels.slots import BLOCK_SCALE_B, DECODE_B, LOAD_B
from torch_fp8_ascend.scaling.formats import as_bytes
from torch_fp8_ascend.scaling.inputs import Inputs
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import outer_stride


# fmt: off
@triton.jit
def forward_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        w = _dequantized(b, stride_b, blocks_b, row_stride_b, k_stride_b, n0, k0, N, k_stop,
                         ROWS=BLOCK_N, COLUMNS=BLOCK_K)
        x = load_k_major(a, stride_a, m0, k0, M, k_stop, ROWS=BLOCK_M, COLUMNS=BLOCK_K)
        acc = tl.dot(x, tl.trans(w), acc, input_precision="ieee")
    return acc


@triton.jit
def backward_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """The weight is (K, N)."""
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        w = _dequantized(b, stride_b, blocks_b, row_stride_b, k_stride_b, k0, n0, k_stop, N,
                         ROWS=BLOCK_K, COLUMNS=BLOCK_N)
        x = load_k_major(a, stride_a, m0, k0, M, k_stop, ROWS=BLOCK_M, COLUMNS=BLOCK_K)
        acc = tl.dot(x, w, acc, input_precision="ieee")
    return acc


@triton.jit
def _dequantized(
    weight: tl.tensor, stride: tl.tensor, grid: tl.tensor, row_stride: tl.tensor,
    column_stride: tl.tensor, row0: tl.tensor, column0: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:
    IS_MX: tl.constexpr = grid.dtype.element_ty == tl.uint8
    codes = LOAD_B(weight, stride, row0, column0, rows, columns, ROWS=ROWS, COLUMNS=COLUMNS)
    block = column0 // (32 if IS_MX else 128)
    scale = BLOCK_SCALE_B(grid, row_stride, column_stride, row0, rows, block, ROWS=ROWS)
    values, scale = DECODE_B(codes).to(tl.float32), along(scale, AXIS=0)
    if IS_MX:
        upper, scale = e8m0_halves(scale)
        values *= upper
    return values * scale
# fmt: on


def launch(
    inputs: Inputs, out: torch.Tensor, recipe: Recipe, config: GemmConfig, backward: bool
) -> Launch:
    """Whatever the recipe, B's scales are its `blocks`, and are contiguous."""
    rows, weight, grid = inputs.a.data, inputs.b.data, inputs.b.blocks
    assert grid is not None
    tile, k_major = config.tile, config.b_k_major
    is_shared = recipe in (Recipe.TENSORWISE, Recipe.BLOCK_128X128)
    kernel = assemble(
        experts_mm_kernel,
        MAIN_LOOP=backward_loop if backward else forward_loop,
        LOAD_B=operands.load_k_major if k_major else operands.load_mn_major,
        DECODE_B=decoder(weight.dtype, config.emulated),
        BLOCK_SCALE_B=scales.load_128x128 if is_shared else scales.load_strided,
        EPILOGUE=epilogues.store,
    )
    return Launch(
        kernel,
        (config.max_programs, 1, 1),
        **dict.fromkeys(("scale_a", "blocks_a", "scale_b", "scale_result", "out2", "LIMIT")),
        **dict.fromkeys(("row_stride_a", "k_stride_a", "step_scale_b"), 0),
        N=out.shape[1],
        K=rows.shape[1],
        offs=inputs.offs,
        groups=len(weight),
        a=rows,
        stride_a=outer_stride(rows),
        b=as_bytes(weight),
        stride_b=outer_stride(weight, k_major),
        step_b=weight.stride(0),
        blocks_b=grid,
        step_blocks_b=0 if recipe is Recipe.TENSORWISE else grid.stride(0),
        row_stride_b=0 if recipe is Recipe.TENSORWISE else grid.stride(1),
        k_stride_b=1 if recipe.span else 0,
        out=out,
        stride_out=outer_stride(out),
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        STAGES=tile.num_stages,
        GROUP_M=tile.group_m,
        LONG_OFFSETS=True,
        GATED=False,
    )
