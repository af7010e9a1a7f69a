"""Quantisation in plain torch ops: the last path, and on the CPU the answer to its self-checks."""

import math

import torch
import torch.nn.functional as F

from torch_fp8_ascend.ops import codes
from torch_fp8_ascend.scaling.formats import E8M0, FP8_MAX, SMALLEST_SCALE
from torch_fp8_ascend.scaling.recipes import Recipe


def quantize(x: torch.Tensor, recipe: Recipe, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """`x` is a matrix or a stack. The scales come in the right order, but not the right shape."""
    values, limit = x.float(), FP8_MAX[dtype]
    amax = _block_maxima(values.abs(), recipe)
    if recipe is Recipe.BLOCK_1X32:
        code = (amax.view(torch.int32) // 2**23 - int(math.log2(limit))).clamp(min=0)
        divisor = codes.decode(code.clamp(min=1).to(torch.uint8), E8M0)
        divisor = torch.where(amax.isnan(), math.inf, divisor)
        scale = torch.where(amax.isnan(), 255, code).to(torch.uint8).view(E8M0)
    else:
        # Some devices divide by a Python number through its reciprocal.
        scale = divisor = (amax / torch.full_like(amax, limit)).clamp(min=SMALLEST_SCALE)
    return codes.encode(values / _spread(divisor, recipe, x.shape), dtype), scale


def dequantize(
    data: torch.Tensor, scale: torch.Tensor, recipe: Recipe, dtype: torch.dtype
) -> torch.Tensor:
    values = codes.decode(data, data.dtype)
    height = -(-data.shape[-2] // 128) if recipe is Recipe.BLOCK_128X128 else data.shape[-2]
    for factor in codes.factors(scale, recipe.scale_dtype):
        shape = (1, 1) if recipe is Recipe.TENSORWISE else (*data.shape[:-2], height, -1)
        values = values * _spread(factor.reshape(shape), recipe, data.shape)
    return values.to(dtype)


def cast(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return codes.encode(x.float() / scale.reshape(1), dtype)


def _block_maxima(sizes: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    if not recipe.span:
        return sizes.amax(-1 if recipe is Recipe.ROWWISE else (), keepdim=True)
    whole = 64 if recipe is Recipe.BLOCK_1X32 else 128  # MX scales come in pairs
    amax = F.pad(sizes, (0, -sizes.shape[-1] % whole)).unflatten(-1, (-1, recipe.span)).amax(-1)
    if recipe is Recipe.BLOCK_128X128:
        return F.pad(amax, (0, 0, 0, -amax.shape[-2] % 128)).unflatten(-2, (-1, 128)).amax(-2)
    return amax


def _spread(grid: torch.Tensor, recipe: Recipe, shape: torch.Size) -> torch.Tensor:
    if recipe is Recipe.BLOCK_128X128:
        grid = grid.repeat_interleave(128, -2)[..., : shape[-2], :]
    return grid.repeat_interleave(recipe.span, -1)[..., : shape[-1]] if recipe.span else grid
