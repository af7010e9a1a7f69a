"""The recipes: which block of an operand shares one scale."""

import enum
from collections.abc import Sequence

import torch

from torch_fp8_ascend.scaling.call import Scaling
from torch_fp8_ascend.scaling.errors import ScaledMMError, check_dtype, one_of
from torch_fp8_ascend.scaling.formats import E8M0
from torch_fp8_ascend.scaling.sizes import holds, require_shape

Shape = tuple[int, ...]


class Recipe(enum.Enum):
    """In the order of torch's ScalingType."""

    TENSORWISE = "tensorwise"
    ROWWISE = "rowwise"
    BLOCK_1X16 = "1x16"
    BLOCK_1X32 = "1x32"
    BLOCK_1X128 = "1x128"
    BLOCK_128X128 = "128x128"

    @property
    def span(self) -> int:
        """The elements along K under one scale, or 0 where the scale is the same all along K."""
        return _SPANS.get(self, 0)

    @property
    def scale_dtype(self) -> torch.dtype:
        return {16: torch.float8_e4m3fn, 32: E8M0}.get(self.span, torch.float32)


_SPANS = {
    Recipe.BLOCK_1X16: 16,
    Recipe.BLOCK_1X32: 32,
    Recipe.BLOCK_1X128: 128,
    Recipe.BLOCK_128X128: 128,
}
_BY_LABEL = dict(enumerate(Recipe))


def read_label(side: str, scaling: Scaling[torch.Tensor]) -> Recipe | None:
    """The recipe that a v2 call names for one operand. v1 names none."""
    labels = scaling.labels
    if labels is None:
        return None
    if not labels or len(labels) != len(scaling.tensors):
        raise ScaledMMError(
            f"scale_{side} and recipe_{side} must have the same length, 1 or more, "
            f"but got {len(scaling.tensors)} and {len(labels)}"
        )
    if any(label not in _BY_LABEL for label in labels):
        raise ScaledMMError(
            f"recipe_{side} must hold ScalingType values, 0 to 5, but got {list(labels)}"
        )
    if any(swizzle not in (0, 1) for swizzle in scaling.swizzles):
        raise ScaledMMError(
            f"swizzle_{side} must hold SwizzleType values, 0 or 1, but got {list(scaling.swizzles)}"
        )
    recipes = [_BY_LABEL[label] for label in labels]
    if len(recipes) > 1 and recipes != [Recipe.BLOCK_1X16, Recipe.TENSORWISE]:
        raise ScaledMMError(
            f"scale_{side} must be one tensor, or two for NVFP4 (1x16, then tensorwise), "
            f"but got {', '.join(recipe.value for recipe in recipes)}"
        )
    return recipes[0]


def tensor_or_rows(name: str, scale: torch.Tensor, per_row: Sequence[Shape]) -> Recipe:
    check_dtype(name, scale.dtype, (torch.float32,))
    if is_single(scale):
        return Recipe.TENSORWISE
    if require_shape(scale.shape, per_row):
        return Recipe.ROWWISE
    raise ScaledMMError(
        f"{name} must have one element (tensorwise) or shape {one_of(per_row)} (rowwise), "
        f"but got shape {tuple(scale.shape)}"
    )


def is_single(scale: torch.Tensor) -> bool:
    return scale.dim() <= 2 and holds(scale.numel() == 1)
