"""Brings tensors into the layouts that the kernels read and write."""

import torch

from torch_fp8_ascend.backends.ascend.nz import plain_format
from torch_fp8_ascend.scaling.formats import FP4, as_bytes
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.sizes import contiguous_dim


def rows_by_k(operand: torch.Tensor, k_dim: int) -> tuple[torch.Tensor, bool]:
    """The operand as (..., rows, K) with one of those two contiguous, and whether it is K."""
    if operand.dtype == FP4:
        operand = operand.view(torch.uint8)
    if k_dim == 0:
        operand = operand.mT
    inner = contiguous_dim(operand.shape[-2:], operand.stride()[-2:], preferred=1)
    if inner is None:
        return as_bytes(operand).contiguous().view(operand.dtype), True
    return operand, inner == 1


def block_scales(scale: torch.Tensor, grid: Grid, stacked: bool) -> torch.Tensor:
    """Rows first, and as bytes unless fp32. Only pairs whose two bytes lie apart are copied."""
    scale = as_bytes(plain_format(scale))
    if grid.layout == "swizzled":
        return scale
    pairs = grid.layout == "pairs"
    if scale.dim() < stacked + 2 + pairs:
        scale = scale[None]
    if grid.transposed:
        scale = scale.transpose(int(stacked), stacked + 1)
    return scale.contiguous() if pairs and scale.stride(-1) != 1 else scale


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of any rank as a matrix of contiguous rows, which run along its last dimension."""
    shape = tensor.shape[:-1].numel(), tensor.shape[-1:].numel()
    matrix = as_bytes(plain_format(tensor)).reshape(shape)
    if contiguous_dim(shape, matrix.stride(), preferred=1) != 1:
        matrix = matrix.contiguous()
    return matrix.view(tensor.dtype)


def vector(tensor: torch.Tensor) -> torch.Tensor:
    return plain_format(tensor).contiguous()


def copy_into(out: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if out.shape != result.shape:
        out.resize_(result.shape)
    as_bytes(out).copy_(as_bytes(result))
    return out
