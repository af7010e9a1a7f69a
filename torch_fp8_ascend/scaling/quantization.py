"""What `quantize` and `dequantize` accept, and the shapes of their scales."""

import math

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend.scaling import recipes
from torch_fp8_ascend.scaling.describe import check_dimensions
from torch_fp8_ascend.scaling.errors import ScaledMMError, check_devices, check_dtype, one_of
from torch_fp8_ascend.scaling.formats import FP8_DTYPES, WIDE_DTYPES
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import same_shape


def recipe_name(recipe: str | ScalingType) -> str:
    if isinstance(recipe, str):
        return recipe
    if not isinstance(recipe, ScalingType):
        raise ScaledMMError(f"recipe must be a name or a ScalingType, but got {recipe!r}")
    return list(Recipe)[recipe.value].value


def check_quantize(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> None:
    served = [served.value for served in recipes.SERVED]
    if recipe not in served:
        raise ScaledMMError(f"recipe must be {one_of(map(repr, served))}, but got {recipe!r}")
    check_dtype("x", x.dtype, WIDE_DTYPES)
    check_dtype("dtype", dtype, FP8_DTYPES)
    check_dimensions(math.prod(x.shape[:-1]), *x.shape[-1:])


def scale_shape(shape: torch.Size, recipe: str) -> tuple[int, ...]:
    return (1, 1) if recipe == Recipe.TENSORWISE.value else (*shape[:-1], 1)


def read_dequantize(data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> Recipe:
    check_devices(("data", data), ("scale", scale))
    check_dtype("data", data.dtype, FP8_DTYPES)
    check_dtype("dtype", dtype, WIDE_DTYPES)
    check_dimensions(math.prod(data.shape[:-1]), *data.shape[-1:])
    return recipes.tensor_or_rows("scale", scale, [scale_shape(data.shape, Recipe.ROWWISE.value)])


def is_transposed(data: torch.Tensor, scale: torch.Tensor) -> bool:
    """Whether these are a quantised weight's `data.t()` and `scale.t()`."""
    return (
        data.dim() == 2
        and not recipes.is_single(scale)
        and same_shape(scale.shape, (1, data.shape[1]))
    )
