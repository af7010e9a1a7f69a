"""The arithmetic of a recipe in plain torch ops, for a matrix or a stack."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from torch_fp8_ascend.scaling.formats import FP8_MAX, SMALLEST_SCALE
from torch_fp8_ascend.scaling.recipes import Recipe


def block_maxima(sizes: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """The largest under each scale, as (..., rows, blocks)."""
    if not recipe.span:
        return sizes.amax(-1 if recipe is Recipe.ROWWISE else [*range(sizes.dim())], keepdim=True)
    whole = 64 if recipe is Recipe.BLOCK_1X32 else 128  # MX scales come in pairs
    amax = F.pad(sizes, (0, -sizes.shape[-1] % whole)).unflatten(-1, (-1, recipe.span)).amax(-1)
    if recipe is Recipe.BLOCK_128X128:
        return F.pad(amax, (0, 0, 0, -amax.shape[-2] % 128)).unflatten(-2, (-1, 128)).amax(-2)
    return amax


def scale_for(amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Some devices divide by a Python number through its reciprocal, which rounds differently.
    return (amax / torch.full_like(amax, FP8_MAX[dtype])).clamp(min=SMALLEST_SCALE)


def spread(grid: torch.Tensor, recipe: Recipe, shape: Sequence[int]) -> torch.Tensor:
    """Scales of (..., rows, blocks), repeated so that they broadcast over data of `shape`."""
    if recipe is Recipe.BLOCK_128X128:
        grid = grid.repeat_interleave(128, -2)[..., : shape[-2], :]
    return grid.repeat_interleave(recipe.span, -1)[..., : shape[-1]] if recipe.span else grid
