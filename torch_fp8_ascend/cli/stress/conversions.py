"""Draws calls that convert into or out of FP8. Their answers are exact."""

from dataclasses import dataclass

import torch

from torch_fp8_ascend.cli.stress import reference
from torch_fp8_ascend.cli.stress.buffers import DENSE, Style, placed
from torch_fp8_ascend.cli.stress.case import Case, Run
from torch_fp8_ascend.cli.stress.gemms import draw_grid, draw_operand
from torch_fp8_ascend.cli.stress.reference import BF16, E4M3, E8M0, FP32, Bounds, exactly, rounded
from torch_fp8_ascend.ops.quantize import dequantize, quantize, quantize_with_transpose

_RECIPES = ("tensorwise", "rowwise", "1x128", "128x128", "1x32")
KINDS = (
    *((op, recipe) for op in ("quantize", "dequantize", "with transpose") for recipe in _RECIPES),
    ("cast", "tensorwise"),
)


@dataclass(frozen=True)
class Conversions:
    op: str
    recipe: str
    rows: range
    k: range
    wide: torch.dtype = BF16
    narrow: torch.dtype = E4M3
    style: Style = DENSE

    def draw(self, run: Run, coarse: bool = False) -> Case:
        rows, k = run.rng.choice(self.rows), run.rng.choice(self.k)
        if self.op == "dequantize":
            return self._dequantize(run, rows, k)
        wide = (torch.randn(rows, k) * 2.0 ** torch.randint(-6, 7, (rows, 1))).to(self.wide)
        x, exact = placed(wide, self.style, run.rng), wide.double()
        if self.op == "cast":
            scale = torch.rand(1) + 0.125
            right = exactly(rounded(rounded(exact / scale.item(), FP32), self.narrow), self.narrow)
            return Case(torch.ops.fp8_ascend.cast, (x, scale, self.narrow), [right])
        args = x, self.recipe, self.narrow
        if self.op == "quantize":
            return Case(quantize, args, self._quantized(exact))
        both = self._quantized(exact) + self._quantized(exact.T.contiguous())
        return Case(quantize_with_transpose, args, both)

    def _quantized(self, x: torch.Tensor) -> list[Bounds]:
        data, grid = reference.quantized(x, self.recipe, self.narrow)
        scale = exactly(self._as_given(grid), E8M0 if self.recipe == "1x32" else FP32)
        return [exactly(data, self.narrow), scale]

    def _dequantize(self, run: Run, rows: int, k: int) -> Case:
        data = draw_operand(self.narrow, (rows, k), coarse=False)
        grid = draw_grid(self.recipe, (), rows, k + -k % 64)
        scales = reference.spread(reference.values(grid), self.recipe, rows, k)
        right = rounded(rounded(reference.values(data) * scales, FP32), self.wide)
        scale = placed(self._as_given(grid), DENSE, run.rng)
        args = placed(data, self.style, run.rng), scale, self.wide
        return Case(dequantize, args, [exactly(right, self.wide)])

    def _as_given(self, grid: torch.Tensor) -> torch.Tensor:
        return grid.unflatten(-1, (-1, 2)) if self.recipe == "1x32" else grid
