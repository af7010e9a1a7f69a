"""Converts into or out of FP8 eagerly, on the first path that has earned trust."""

import functools

import torch

from torch_fp8_ascend import targets
from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.ops import conversion_check, record
from torch_fp8_ascend.ops.conversion_execution import Conversion, run
from torch_fp8_ascend.ops.layouts import as_rows
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.targets.paths import Path, row_paths
from torch_fp8_ascend.targets.plan_rows import plan_blocks, plan_rows
from torch_fp8_ascend.targets.settings import Settings, settings
from torch_fp8_ascend.targets.target import Target
from torch_fp8_ascend.targets.trust import first_trusted


def convert(
    op: str, recipe: Recipe, x: torch.Tensor, *tensors: torch.Tensor
) -> tuple[Path[RowConfig], list[Launch]]:
    """`tensors` are contiguous: the result and the scale, then any two for the transpose."""
    target = targets.require_target(x.device)
    if x.numel() == 0:
        return Path("torch", reason="a size is 0"), []
    rows = as_rows(x)
    conversion = Conversion(op, recipe, x.dtype, tensors[0].dtype, rows.shape[1])
    path = choose(target, x.device, conversion, settings())
    record.note_path(f"fp8_ascend.{op}", recipe.value, path)
    return path, run(path, conversion, rows, tensors)


@functools.lru_cache(maxsize=2**12)
def choose(
    target: Target, device: torch.device, conversion: Conversion, chosen: Settings
) -> Path[RowConfig]:
    def plan(rung: Target) -> RowConfig:
        if conversion.recipe.span:
            return plan_blocks(rung, conversion.k, conversion.recipe)
        scans = conversion.recipe is Recipe.TENSORWISE and not conversion.reads_scale
        return plan_rows(rung, conversion.k, tensorwise=scans)

    check_for = functools.partial(conversion_check.check, device, conversion)
    paths = row_paths(target, plan, chosen)
    return first_trusted(target, device, conversion.op, paths, check_for, chosen.strict)
