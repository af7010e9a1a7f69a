"""The 950's vendor GEMM, aclnnQuantMatmulV5, with arguments in the forms that CANN documents.

It goes through `npu_quant_matmul`, since torch_npu's `_scaled_mm` cannot pass an fp32 bias.
"""

from typing import Any

import torch
import torch.nn.functional as F

from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.reference import codecs
from torch_fp8_ascend.scaling.describe import Gemm, Operand
from torch_fp8_ascend.scaling.formats import E8M0, FP8_DTYPES, WIDE_DTYPES, as_bytes
from torch_fp8_ascend.scaling.inputs import Inputs, Tensors
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv

_LARGE_M = 512


def supports(request: Request) -> bool:
    """Once `run` has adapted the output type, the bias and the scales."""
    gemm = request.gemm
    if gemm.groups or gemm.a.dtype not in FP8_DTYPES:
        return False
    return gemm.span != 128 or (gemm.b.recipe is Recipe.BLOCK_128X128 and request.bias is None)


def is_default(request: Request) -> bool:
    """Whether a supported GEMM is large and worked on stock torch_npu, so must not get slower."""
    gemm, memory, bias = request.gemm, request.memory, request.bias
    if gemm.m < _LARGE_M or gemm.out_dtype not in WIDE_DTYPES:
        return False
    if gemm.a.dtype == gemm.b.dtype == torch.float8_e5m2:  # CANN takes it; `_scaled_mm` did not
        return False
    if bias is not None and (bias != gemm.out_dtype or bias == torch.float32):
        return False
    if gemm.span == 32:
        return gemm.a.grid.layout == gemm.b.grid.layout == "pairs"
    if gemm.a.recipe is gemm.b.recipe is Recipe.ROWWISE:
        return gemm.a.dtype == gemm.b.dtype and memory.a_k_major and memory.b_k_major
    return True


def run(gemm: Gemm, inputs: Inputs) -> torch.Tensor:
    """CANN has no FP8 output, so that one comes back in fp32, ready for its one rounding."""
    import torch_npu

    (a, scale_a), (w, scale_w) = _side(inputs.a, gemm.a), _side(inputs.b, gemm.b)
    options: dict[str, Any] = {}
    if gemm.span:
        heights = (128 if x.recipe is Recipe.BLOCK_128X128 else 1 for x in (gemm.a, gemm.b))
        options["group_sizes"] = [*heights, gemm.span]
        scale_w = scale_w.transpose(0, 1)
    elif inputs.bias is not None and len(scale_a) == 1 and len(scale_w) > 1:
        scale_a = scale_a.expand(gemm.m).contiguous()  # one scale by many takes no bias
    result = torch_npu.npu_quant_matmul(
        a,
        w.t(),
        scale_w,
        pertoken_scale=scale_a,
        bias=None if inputs.bias is None else inputs.bias.reshape(-1).float(),
        output_dtype=gemm.out_dtype if gemm.out_dtype in WIDE_DTYPES else torch.float32,
        **options,
    )
    return result if inputs.scale_result is None else result * inputs.scale_result.reshape(())


def _side(tensors: Tensors, operand: Operand) -> tuple[torch.Tensor, torch.Tensor]:
    """Dense data and its scales. Block scales must lie in the same order as their data."""
    data, recipe = tensors.data, operand.recipe
    by_columns = not data.is_contiguous() and data.t().is_contiguous()
    if not by_columns:
        data = _dense(as_bytes(data)).view(data.dtype)
    if tensors.blocks is None:
        assert tensors.scale is not None
        return data, tensors.scale.reshape(-1)
    (rows, k), square = data.shape, recipe is Recipe.BLOCK_128X128
    blocks = cdiv(k, recipe.span)
    grid = codecs.plain_grid(
        tensors.blocks, operand.grid.layout, cdiv(rows, 128) if square else rows, blocks
    )
    if recipe is Recipe.BLOCK_1X32:
        grid = (F.pad(grid, (0, 1), value=127) if blocks % 2 else grid).unflatten(1, (-1, 2))
    grid = _dense(grid.transpose(0, 1)).transpose(0, 1) if by_columns else _dense(grid)
    return data, grid.view(E8M0) if recipe is Recipe.BLOCK_1X32 else grid


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """torch_npu and CANN read the order from the strides, even those of a dimension of size 1."""
    return tensor.contiguous().view(-1).view(tensor.shape)
