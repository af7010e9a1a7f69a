"""The 950's vendor GEMMs, dense and grouped, with arguments in the forms that CANN documents.

They go through torch_npu's own ops, since its aten ones take no fp32 bias, FP4 or NZ weight.
"""

from typing import Any

import torch
import torch.nn.functional as F

from torch_fp8_ascend.backends.ascend.nz import is_plain
from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.reference import codecs
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.formats import E8M0, FP4, WIDE_DTYPES, as_bytes
from torch_fp8_ascend.scaling.inputs import Inputs, Tensors
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv, round_up

_LARGE_M, _MOST_GROUPS = 512, 1024
_ops = torch.ops.npu


def supports(request: Request) -> bool:
    """Once `run` has adapted the output type, the bias and the scales."""
    gemm, groups = request.gemm, request.gemm.groups
    if groups and (groups.cut != "m" or groups.count > _MOST_GROUPS or request.bias or not gemm.k):
        return False
    if gemm.a.dtype == FP4:
        return gemm.span == 32 and cdiv(gemm.k, 32) % 2 == 0
    if gemm.span == 128:
        a_fits = not groups or gemm.a.recipe is Recipe.BLOCK_1X128
        return a_fits and gemm.b.recipe is Recipe.BLOCK_128X128 and request.bias is None
    return gemm.a.dtype.itemsize == 1


def is_default(request: Request) -> bool:
    """Whether ours would be far slower, or the GEMM is large and worked on stock torch_npu."""
    gemm, memory, bias = request.gemm, request.memory, request.bias
    if gemm.m < _LARGE_M:
        return memory.b_nz  # ours would first copy it
    if gemm.span == 32 or gemm.a.dtype != gemm.b.dtype:  # ours are bound to half the peak or less
        return True
    if gemm.groups:
        return gemm.recipe == "rowwise" and gemm.out_dtype == torch.bfloat16
    if gemm.a.dtype == torch.float8_e5m2 or gemm.out_dtype not in WIDE_DTYPES:
        return False
    if bias is not None and (bias != gemm.out_dtype or bias == torch.float32):
        return False
    return gemm.recipe != "rowwise" or (memory.a_k_major and memory.b_k_major)


def run(gemm: Gemm, inputs: Inputs) -> tuple[torch.Tensor, list[Launch]]:
    """CANN has no FP8 output, so that one comes back in fp32, ready for its one rounding."""
    a, scale_a = _side(inputs.a, gemm.a, gemm.k, inputs.offs)
    w, scale_w = _side(inputs.b, gemm.b, gemm.k)
    dtype = gemm.out_dtype if gemm.out_dtype in WIDE_DTYPES else torch.float32
    options: dict[str, Any] = {"output_dtype": dtype}
    if gemm.span:
        scale_w = scale_w.transpose(w.dim() - 2, w.dim() - 1)
    elif gemm.groups:  # a tensor's one scale is repeated for every row
        scale_a = _dense(scale_a.expand(gemm.m))
        scale_w = _dense(scale_w.expand(len(w) * gemm.n)).view(len(w), gemm.n)
    elif inputs.bias is not None and len(scale_a) == 1 and len(scale_w) > 1:
        scale_a = scale_a.expand(gemm.m).contiguous()  # one scale by many takes no bias
    if gemm.groups:  # it trusts the offsets, and leaves the rows past the last one unwritten
        options |= {"scale": [scale_w], "per_token_scale": [scale_a], "group_list": inputs.offs}
        [result] = _ops.npu_grouped_matmul([a], [w.mT], split_item=2, group_type=0, **options)
    else:
        heights = (128 if x.recipe is Recipe.BLOCK_128X128 else 1 for x in (gemm.a, gemm.b))
        options["group_sizes"] = [*heights, gemm.span] if gemm.span else None
        options["bias"] = None if inputs.bias is None else inputs.bias.reshape(-1).float()
        result = _ops.npu_quant_matmul(a, w.t(), scale_w, pertoken_scale=scale_a, **options)
    if inputs.scale_result is not None:
        result = result * inputs.scale_result.reshape(())
    return result, []


def _side(
    tensors: Tensors, operand: Operand, k: int, ends: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Dense data and its scales. Block scales must lie in the same order as their data."""
    data, grid, recipe = tensors.data, tensors.blocks, operand.recipe
    by_columns = not data.is_contiguous() and data.mT.is_contiguous()
    by_columns &= operand.dtype != FP4 and ends is None  # CANN takes these only along K
    if operand.dtype == FP4 and data.storage_offset():  # torch_npu would give CANN that in bytes
        data = data.clone(memory_format=torch.contiguous_format)
    if not by_columns and is_plain(data):
        data = _dense(as_bytes(data)).view(operand.dtype)
    if grid is None:
        assert tensors.scale is not None
        return data, tensors.scale.reshape(-1)
    blocks, swap = cdiv(k, recipe.span), (data.dim() - 2, data.dim() - 1)
    if operand.grid.layout == "swizzled":
        grid = _unswizzle(grid, data.shape[:-1], blocks, ends)
    if recipe is not Recipe.BLOCK_1X32:
        grid = grid[..., :blocks]
    elif operand.grid.layout != "pairs":
        grid = (F.pad(grid, (0, 1), value=127) if blocks % 2 else grid).unflatten(-1, (-1, 2))
    grid = _dense(grid.transpose(*swap)).transpose(*swap) if by_columns else _dense(grid)
    return data, grid.view(E8M0) if recipe is Recipe.BLOCK_1X32 else grid


def _unswizzle(
    scales: torch.Tensor, shape: torch.Size, blocks: int, ends: torch.Tensor | None
) -> torch.Tensor:
    """Each matrix of a stack, or each group of rows, is padded to 128 rows on its own."""
    rows = shape[-1]
    if ends is None:
        padded = torch.Size((*shape[:-1], round_up(rows, 128)))
        grid = codecs.plain_grid(scales, "swizzled", padded.numel(), blocks)
        return grid.unflatten(0, padded)[..., :rows, :]
    starts, row = F.pad(ends, (1, 0)), torch.arange(rows, device=ends.device)
    padding = F.pad(((starts[:-1] - ends) % 128).cumsum(0), (1, 0))
    grid = codecs.plain_grid(scales, "swizzled", rows + 128 * len(ends), blocks)
    return grid[row + padding[torch.searchsorted(ends, row, right=True)]]


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """torch_npu and CANN read the order from the strides, even those of a dimension of size 1."""
    return tensor.contiguous().view(-1).view(tensor.shape)
