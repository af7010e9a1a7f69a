"""Quantisation in plain torch ops: the last path, and on the CPU the answer to its self-checks."""

import math

import torch

from torch_fp8_ascend.ops import codes
from torch_fp8_ascend.scaling.formats import E8M0, FP8_MAX
from torch_fp8_ascend.scaling.formulas import block_maxima, scale_for, spread
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv


def quantize(x: torch.Tensor, recipe: Recipe, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """`x` is a matrix or a stack. The scales come in the right order, but not the right shape."""
    values, limit = x.float(), FP8_MAX[dtype]
    amax = block_maxima(values.abs(), recipe)
    if recipe is Recipe.BLOCK_1X32:
        code = (amax.view(torch.int32) // 2**23 - int(math.log2(limit))).clamp(min=0)
        divisor = codes.decode(code.clamp(min=1).to(torch.uint8), E8M0)
        divisor = torch.where(amax.isnan(), math.inf, divisor)
        scale = torch.where(amax.isnan(), 255, code).to(torch.uint8).view(E8M0)
    else:
        scale = divisor = scale_for(amax, dtype)
    return codes.encode(values / spread(divisor, recipe, x.shape), dtype), scale


def dequantize(
    data: torch.Tensor, scale: torch.Tensor, recipe: Recipe, dtype: torch.dtype
) -> torch.Tensor:
    values = codes.decode(data, data.dtype)
    height = cdiv(data.shape[-2], 128) if recipe is Recipe.BLOCK_128X128 else data.shape[-2]
    for factor in codes.factors(scale, recipe.scale_dtype):
        shape = (1, 1) if recipe is Recipe.TENSORWISE else (*data.shape[:-2], height, -1)
        values = values * spread(factor.reshape(shape), recipe, data.shape)
    return values.to(dtype)


def cast(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return codes.encode(x.float() / scale.reshape(1), dtype)
