"""What `quantize` and `dequantize` accept, and the shapes of their scales."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType

from torch_fp8_ascend.scaling.describe import check_dimensions
from torch_fp8_ascend.scaling.errors import (
    ScaledMMError,
    check_choice,
    check_devices,
    check_dtype,
    one_of,
)
from torch_fp8_ascend.scaling.formats import E8M0, FP8_DTYPES, WIDE_DTYPES
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.recipes import BY_LABEL, Recipe, Shape, is_single
from torch_fp8_ascend.scaling.sizes import cdiv, require_shape, same_shape

RECIPES = ("tensorwise", "rowwise", "1x128", "128x128", "1x32")


def recipe_name(recipe: str | ScalingType) -> str:
    if isinstance(recipe, str):
        return recipe
    if not isinstance(recipe, ScalingType):
        raise ScaledMMError(f"recipe must be a name or a ScalingType, but got {recipe!r}")
    return BY_LABEL[recipe.value].value


def check_quantize(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> None:
    check_choice("recipe", recipe, RECIPES)
    if x.dim() < (least := _least_rank(Recipe(recipe))):
        raise ScaledMMError(
            f"x must be at least {least}-D for {recipe} scales, but got shape {tuple(x.shape)}"
        )
    check_dtype("x", x.dtype, WIDE_DTYPES)
    check_dtype("dtype", dtype, FP8_DTYPES)
    check_dimensions(math.prod(x.shape[:-1]), *x.shape[-1:])


def check_cast(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> None:
    check_quantize(x, "tensorwise", dtype)
    check_devices(("x", x), ("scale", scale))
    check_dtype("scale", scale.dtype, (torch.float32,))
    if not is_single(scale):
        raise ScaledMMError(f"scale must have one element, but got shape {tuple(scale.shape)}")


def scale_shape(shape: Sequence[int], recipe: Recipe) -> Shape:
    if recipe is Recipe.TENSORWISE:
        return 1, 1
    if recipe is Recipe.ROWWISE:
        return *shape[:-1], 1
    if recipe is Recipe.BLOCK_1X32:
        return *shape[:-1], cdiv(shape[-1], 64), 2
    if recipe is Recipe.BLOCK_1X128:
        return *shape[:-1], cdiv(shape[-1], 128)
    return *shape[:-2], cdiv(shape[-2], 128), cdiv(shape[-1], 128)


def in_pairs(scales: torch.Tensor) -> torch.Tensor:
    """MX scales of (rows, blocks) as `quantize` gives them: a zero fills a last odd pair."""
    codes = scales.view(torch.uint8)
    return F.pad(codes, (0, codes.shape[1] % 2)).unflatten(1, (-1, 2)).view(E8M0)


def read_dequantize(data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> Recipe:
    check_devices(("data", data), ("scale", scale))
    check_dtype("data", data.dtype, FP8_DTYPES)
    check_dtype("dtype", dtype, WIDE_DTYPES)
    check_dimensions(math.prod(data.shape[:-1]), *data.shape[-1:])
    return read_grid("scale", data.shape, scale).recipe


def read_grid(name: str, shape: Sequence[int], scale: torch.Tensor) -> Grid:
    """The recipe with which `quantize` gives this scale for data of this shape."""
    if scale.dtype == torch.float32 and is_single(scale):
        return Grid(Recipe.TENSORWISE)
    shapes = _scale_shapes(shape)
    for fits in (same_shape, lambda given, right: require_shape(given, [right])):
        for recipe, right in shapes.items():
            if scale.dtype == recipe.scale_dtype and fits(scale.shape, right):
                return Grid(recipe, "pairs" if recipe is Recipe.BLOCK_1X32 else "strided")
    listed = (f"{x.scale_dtype} {right} ({x.value})" for x, right in shapes.items())
    raise ScaledMMError(
        f"{name} must be {one_of(['one float32 (tensorwise)', *listed])}, "
        f"but got {scale.dtype} {tuple(scale.shape)}"
    )


def is_transposed(data: torch.Tensor, scale: torch.Tensor) -> bool:
    """Whether these are a quantised weight's `data.t()` and `scale.transpose(0, 1)`."""

    def fits(shape: Sequence[int], given: Sequence[int]) -> bool:
        return any(same_shape(given, right) for right in _scale_shapes(shape).values())

    if data.dim() != 2 or scale.dim() < 2 or is_single(scale):
        return False
    swapped = scale.shape[1], scale.shape[0], *scale.shape[2:]
    return not fits(data.shape, scale.shape) and fits(data.shape[::-1], swapped)


def _scale_shapes(shape: Sequence[int]) -> dict[Recipe, Shape]:
    recipes = [x for x in map(Recipe, RECIPES[1:]) if len(shape) >= _least_rank(x)]
    return {recipe: scale_shape(shape, recipe) for recipe in recipes}


def _least_rank(recipe: Recipe) -> int:
    return 2 if recipe is Recipe.BLOCK_128X128 else 1 if recipe.span else 0
