"""Lays block scales along the rows, so that one step of a GEMM finds its own side by side."""

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.scaling.sizes import cdiv

_ROWS, _BLOCKS = 64, 16


# fmt: off
@triton.jit(do_not_specialize=["M"])
def transpose_scales_kernel(
    scales: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor, out: tl.tensor, M: tl.tensor,
    blocks: tl.tensor, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:
    across = tl.cdiv(blocks, BLOCKS)
    row = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    block = (tl.program_id(0) % across * BLOCKS + tl.arange(0, BLOCKS)[None, :]).to(tl.int64)
    inside = (row < M) & (block < blocks)
    found = tl.load(scales + row * row_stride + block * k_stride, inside)
    tl.store(out + block * M + row, found, inside)
# fmt: on


def along_rows(scales: torch.Tensor) -> tuple[torch.Tensor, Launch]:
    """A copy of a (rows, blocks) matrix with strides (1, rows), and the launch that fills it."""
    rows, blocks = scales.shape
    out = scales.new_empty((blocks, rows))
    launch = Launch(
        transpose_scales_kernel,
        (cdiv(rows, _ROWS) * cdiv(blocks, _BLOCKS), 1, 1),
        [out],
        scales=scales,
        row_stride=scales.stride(0),
        k_stride=scales.stride(1),
        out=out,
        M=rows,
        blocks=blocks,
        ROWS=_ROWS,
        BLOCKS=_BLOCKS,
    )
    return out.t(), launch
