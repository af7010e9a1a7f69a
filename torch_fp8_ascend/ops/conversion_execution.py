"""Runs a conversion into or out of FP8 on a given path."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.ops import plain_quantize
from torch_fp8_ascend.ops.layouts import copyable, run_on_device_of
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
) -> list[Launch]:
    if path.config is None:
        for target, result in zip(tensors, plain(conversion, rows, *tensors[:2]), strict=False):
            copyable(target).copy_(copyable(result).reshape(target.shape))
        return []
    # These import Triton.
    from torch_fp8_ascend.kernels import quantize, quantize_blocks, quantize_transposed

    build: Callable[..., list[Launch]] = quantize.quantize_launches
    if conversion.recipe.span:
        build = quantize_blocks.block_launches
    elif conversion.reads_scale:
        build = quantize.rescale_launches
    elif conversion.op == "quantize_with_transpose":
        build = quantize_transposed.transposing_launches
    launches = build(path.config, conversion.recipe, rows, *tensors)
    run_on_device_of(rows, launches)
    return launches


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
