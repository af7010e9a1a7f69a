"""Runs a conversion into or out of FP8 on a given path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.ops import plain_quantize
from torch_fp8_ascend.ops.layouts import copyable, on_device_of
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.targets.paths import Path


@dataclass(frozen=True)
class Conversion:
    op: str  # "quantize", "quantize_with_transpose", "dequantize" or "cast"
    recipe: Recipe
    source: torch.dtype
    result: torch.dtype
    k: int

    @property
    def reads_scale(self) -> bool:
        return self.op in ("dequantize", "cast")


def run(
    path: Path[RowConfig],
    conversion: Conversion,
    rows: torch.Tensor,
    tensors: Sequence[torch.Tensor],
) -> None:
    if path.config is None:
        for target, result in zip(tensors, plain(conversion, rows, *tensors[:2]), strict=False):
            copyable(target).copy_(copyable(result).reshape(target.shape))
        return
    # These import Triton.
    from torch_fp8_ascend.kernels import quantize, quantize_blocks, quantize_transposed

    launch: Callable[..., None] = quantize.launch_quantize
    if conversion.recipe.span:
        launch = quantize_blocks.launch_over_blocks
    elif conversion.reads_scale:
        launch = quantize.launch_rescale
    elif len(tensors) == 4:
        launch = quantize_transposed.launch_quantize_with_transpose
    with on_device_of(rows):
        launch(path.config, conversion.recipe, rows, *tensors)


def plain(
    conversion: Conversion, rows: torch.Tensor, out: torch.Tensor, scale: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    recipe, dtype = conversion.recipe, conversion.result
    x = rows.unflatten(0, (-1, out.shape[-2])) if recipe is Recipe.BLOCK_128X128 else rows
    if conversion.op == "dequantize":
        return (plain_quantize.dequantize(x, scale, recipe, dtype),)
    if conversion.op == "cast":
        return (plain_quantize.cast(x, scale, dtype),)
    sources = (x,) if conversion.op == "quantize" else (x, x.t())
    return tuple(
        part for source in sources for part in plain_quantize.quantize(source, recipe, dtype)
    )
