"""The recipes: which block of an operand shares one scale."""

import enum

import torch

from torch_fp8_ascend.scaling.formats import E8M0
from torch_fp8_ascend.scaling.sizes import holds

Shape = tuple[int, ...]


class Recipe(enum.Enum):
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
BY_LABEL = dict(enumerate(Recipe))  # Recipe is in the order of torch's ScalingType
LABELS = {recipe: label for label, recipe in BY_LABEL.items()}


def is_single(scale: torch.Tensor) -> bool:
    return scale.dim() <= 2 and holds(scale.numel() == 1)
