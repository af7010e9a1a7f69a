"""An eager conversion into or out of FP8: its paths, its launches and its self-check."""

import functools
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from torch_fp8_ascend import backends
from torch_fp8_ascend.backends.planner import plan_blocks, plan_rows
from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.reference import quantize as reference
from torch_fp8_ascend.runtime import record, selector
from torch_fp8_ascend.runtime.launch_cache import launch_all
from torch_fp8_ascend.runtime.paths import Path, row_paths
from torch_fp8_ascend.runtime.settings import Settings
from torch_fp8_ascend.runtime.strides import as_rows
from torch_fp8_ascend.runtime.verdicts import Check
from torch_fp8_ascend.scaling.formats import as_bytes
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.testing.conversions import Conversions

_MOST_PROGRAMS_CHECKED = 128


def convert(
    op: str, recipe: Recipe, x: torch.Tensor, *tensors: torch.Tensor
) -> tuple[Path, list[Launch]]:
    """`tensors` are contiguous: the result and the scale, then any two for the transpose."""
    target = backends.require_target(x.device)
    if x.numel() == 0:
        return Path("torch", reason="a size is 0"), []
    rows = as_rows(x)
    work = Conversion(target, x.device, op, recipe, x.dtype, tensors[0].dtype, rows.shape[1])
    path, launches = selector.run(work, functools.partial(work.run, rows, tensors))
    record.note_path(f"fp8_ascend.{op}", recipe.value, path)
    return path, launches


@dataclass(frozen=True)
class Conversion(selector.Work):
    what = "a conversion"
    op: str  # "quantize", "quantize_with_transpose", "dequantize" or "cast"
    recipe: Recipe
    source: torch.dtype
    result: torch.dtype
    k: int

    @property
    def reads_scale(self) -> bool:
        return self.op in ("dequantize", "cast")

    def paths(self, chosen: Settings) -> Iterable[Path]:
        return row_paths(self.target, self.plan, chosen)

    def plan(self, level: Target) -> RowConfig:
        if self.recipe.span:
            return plan_blocks(level, self.k, self.recipe)
        scans = self.recipe is Recipe.TENSORWISE and not self.reads_scale
        return plan_rows(level, self.k, tensorwise=scans)

    def run(self, rows: torch.Tensor, tensors: Sequence[torch.Tensor], path: Path) -> list[Launch]:
        if path.config is None:
            for out, result in zip(tensors, self._in_torch(rows, *tensors[:2]), strict=False):
                as_bytes(out).copy_(as_bytes(result).reshape(out.shape))
            return []
        launches = self.launches(path.config, rows, *tensors)
        launch_all(self.target, path.config, rows.device, launches)
        return launches

    def launches(
        self, config: RowConfig, rows: torch.Tensor, *tensors: torch.Tensor
    ) -> list[Launch]:
        # These import Triton.
        from torch_fp8_ascend.kernels.quantize import blocks, transposed
        from torch_fp8_ascend.kernels.quantize import rows as row_kernels

        build: Callable[..., list[Launch]] = row_kernels.quantize_launches
        if self.recipe.span:
            build = blocks.block_launches
        elif self.reads_scale:
            build = row_kernels.rescale_launches
        elif self.op == "quantize_with_transpose":
            build = transposed.transposing_launches
        divide = self.target.division("scale" if self.reads_scale else "amax")
        return build(row_kernels.RowBuilder(config, self.recipe, rows, divide), *tensors)

    def _in_torch(
        self, rows: torch.Tensor, out: torch.Tensor, scale: torch.Tensor
    ) -> list[torch.Tensor]:
        recipe, dtype = self.recipe, self.result
        x = rows.unflatten(0, (-1, out.shape[-2])) if recipe is Recipe.BLOCK_128X128 else rows
        if self.op == "dequantize":
            return [reference.dequantize(x, scale, recipe).to(dtype)]
        if self.op == "cast":
            return [reference.cast(x, scale.reshape(1), dtype)]
        sources = (x,) if self.op == "quantize" else (x, x.t())
        return [part for source in sources for part in reference.quantize(source, recipe, dtype)]

    def check(self, path: Path) -> Check:
        """More blocks than programs, a ragged last one, and rows in the regime of the call's."""
        config = path.config
        k = config.k * (1 if self.k <= config.k else 2)
        k -= 0 if self.k % config.k == 0 else 16 if self.k % 16 == 0 else 19
        programs = min(config.max_programs, _MOST_PROGRAMS_CHECKED)
        height = 128 if self.recipe is Recipe.BLOCK_128X128 else config.rows
        bands = programs // (2 if k > config.k and self.recipe.span else 1) + 1
        types = (
            (self.result, self.source) if self.op == "dequantize" else (self.source, self.result)
        )
        probe = Conversions(
            self.op, self.recipe.value, bands * height - height // 2, k, *types, True
        )

        def compare() -> None:
            case = probe.draw(random.Random(0)).on(self.device)
            x, *given = case.tensors
            results = [x.new_empty(right.value.shape, dtype=right.dtype) for right in case.right]
            self.run(x, [*results, *map(as_bytes, given)], path)
            case.check(results)

        return Check(f"{path.name}: {probe!r} {config!r}", compare)
