"""Draws GEMM calls in each layout of docs/recipes.md."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal

import torch
import torch.nn.functional as F

from torch_fp8_ascend.cli.stress import reference
from torch_fp8_ascend.cli.stress.buffers import DENSE, GUARD, Style, placed
from torch_fp8_ascend.cli.stress.case import Case, Run
from torch_fp8_ascend.cli.stress.reference import BF16, BLOCKS, E4M3, E8M0, FP4, Bounds, Scaled
from torch_fp8_ascend.ops.gemv import bf16fp8bf16_fast_gemv, fp8fp8bf16_fast_gemv
from torch_fp8_ascend.ops.layouts import copyable
from torch_fp8_ascend.ops.quantize import quantize

aten = torch.ops.aten
# "layer" quantises A first, and ends in a ReLU. The last four are grouped, by what `offs` divides.
Form = Literal["mm", "out", "gemv", "layer", "m", "n", "k", "stack"]
GROUPED: tuple[Form, ...] = ("m", "n", "k", "stack")

_LABELS = ("tensorwise", "rowwise", "1x16", "1x32", "1x128", "128x128")  # as torch numbers them
_OTHER_ROUNDINGS = 32  # in scaling a sum, and in adding its parts


@dataclass(frozen=True)
class Gemms:
    m: range
    n: range
    k: range
    recipes: tuple[str, str] = ("rowwise", "rowwise")
    layout: str = "plain"  # or "padded", "pairs", "swizzled"
    form: Form = "mm"
    v2: bool = False
    dtypes: tuple[torch.dtype, torch.dtype] = (E4M3, E4M3)
    out: torch.dtype = BF16
    bias: torch.dtype | None = None
    extra_scale: bool = False  # v1's `scale_result`, or NVFP4's second level
    fast: bool = False
    groups: int = 3
    style_a: Style = DENSE
    style_b: Style = DENSE
    style_rest: Style = DENSE

    def __str__(self) -> str:
        chosen = (x.name for x in fields(self)[3:] if getattr(self, x.name) != x.default)
        return f"Gemms({', '.join(f'{name}={getattr(self, name)}' for name in chosen)})"

    def draw(self, run: Run, coarse: bool = False) -> Case:
        rng = run.rng
        size = {name: rng.choice(getattr(self, name)) for name in "mnk"}
        ends = []
        if self.form in size:  # some groups are empty, and the last may stop short
            length = size[self.form]
            inside = [rng.randint(0, length) for _ in range(self.groups)]
            ends = sorted(rng.choices([0, length, *inside, *inside], k=self.groups))
            ends[-1] = rng.choice([ends[-1], length])
        a, scale_a, x = self._side("a", size["m"], size["k"], ends, run, coarse)
        w, scale_b, y = self._side("b", size["n"], size["k"], ends, run, coarse)
        bias = None
        if self.bias:
            shape = (self.groups, size["n"]) if self.form in GROUPED else (size["n"],)
            bias = placed(torch.randn(shape).to(self.bias), self.style_rest, rng)
        extra = torch.rand(1) + 0.5 if self.extra_scale else None
        factor = 1.0 if extra is None else extra.item()
        if self.v2:
            x, factor = Scaled(x.values, x.scales * factor), 1.0
        is_exact = coarse and self.form != "layer"
        right = self._answer(x, y, ends, bias, factor, is_exact, run.device.type == "cuda")

        if self.form == "gemv":
            if a.dtype == BF16:
                return Case(bf16fp8bf16_fast_gemv, (a, w, scale_b), [right])
            return Case(fp8fp8bf16_fast_gemv, (a, w, scale_a, scale_b), [right])
        if self.form == "layer":
            right = Bounds(right.low.relu(), right.high.relu(), self.out)
            return Case(self._layer(), (a, w.mT, scale_b, bias), [right])
        offs: list[torch.Tensor | None] = []
        if self.form in GROUPED:
            offs = [torch.tensor(ends, dtype=torch.int32) if ends else None]
        if self.v2:
            op = aten._scaled_grouped_mm_v2 if offs else aten._scaled_mm_v2
            scales = *self._labelled(0, scale_a, extra), *self._labelled(1, scale_b, None)
            args = a, w.mT, *scales, *offs, bias, self.out, [], self.fast
        else:
            op = aten._scaled_grouped_mm if offs else aten._scaled_mm
            args = a, w.mT, scale_a, scale_b, *offs, bias, extra, self.out, self.fast
        if self.form != "out":
            return Case(op.default, args, [right])
        stale = torch.full((size["m"], size["n"] * self.out.itemsize), GUARD, dtype=torch.uint8)
        return Case(op.out, args, [right], placed(stale.view(self.out), self.style_rest, rng))

    def _layer(self) -> Callable[..., torch.Tensor]:
        recipe, dtype, out = self.recipes[0], self.dtypes[0], self.out

        def layer(x: torch.Tensor, b: torch.Tensor, scale_b: torch.Tensor, bias: Any) -> Any:
            a, scale_a = quantize(x, recipe, dtype)
            return torch._scaled_mm(a, b, scale_a, scale_b, bias, None, out).relu()

        return layer

    def _labelled(self, side: int, *scales: torch.Tensor | None) -> tuple[list[Any], ...]:
        given = [scale for scale in scales if scale is not None]
        labels = [_LABELS.index(self.recipes[side]), 0][: len(given)]
        return given, labels, [1] if self.layout == "swizzled" else []

    def _side(
        self, side: str, rows: int, k: int, ends: list[int], run: Run, coarse: bool
    ) -> tuple[torch.Tensor, torch.Tensor, Scaled]:
        """The operand as (..., rows, K), its scales as the call takes them, and their values."""
        index, style = (0, self.style_a) if side == "a" else (1, self.style_b)
        recipe, dtype = self.recipes[index], self.dtypes[index]
        if self.form == "layer" and side == "a":
            wide = torch.randn(rows, k).to(BF16)
            data, grid = reference.quantized(wide.double(), recipe, dtype)
            scaled = Scaled(data, reference.spread(grid, recipe, rows, k))
            return placed(wide, style, run.rng), grid, scaled
        stack = (self.groups,) if self.form in ("stack", "nm"[index]) else ()
        data = draw_operand(dtype, (*stack, rows, k), coarse)
        values = reference.values(data)
        if (
            ends
            and not stack
            and (self.layout == "swizzled" or (self.form, recipe) == ("k", "rowwise"))
        ):
            scale, scales = self._scales_by_group(recipe, rows, k, ends)
            scale = placed(scale, Style(gaps=self.style_rest.gaps), run.rng)
        else:
            grid = draw_grid(recipe, stack, rows, k)
            scales = reference.spread(reference.values(grid), recipe, rows, k).expand_as(values)
            scale = self._laid_out(grid, side, run)
        scales = torch.ones_like(values) if dtype == BF16 else scales
        return placed(data, style, run.rng, len(stack)), scale, Scaled(values, scales)

    def _scales_by_group(
        self, recipe: str, rows: int, k: int, ends: list[int]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Each group of one matrix has scales of its own, one after another."""
        scales, parts = torch.zeros(rows, k, dtype=torch.float64), []
        for start, stop in itertools.pairwise([0, *ends]):
            own = scales[:, start:stop] if self.form == "k" else scales[start:stop]
            grid = draw_grid(recipe, (), *own.shape)
            own.copy_(reference.spread(reference.values(grid), recipe, *own.shape))
            parts.append(copyable(grid.flatten() if recipe == "rowwise" else _swizzled(grid)))
        if recipe != "rowwise":  # however short the groups, there must be enough for the whole
            whole = _swizzled(draw_grid(recipe, (), rows, k)).numel()
            parts.append(parts[0].new_full((max(0, whole - sum(map(len, parts))),), GUARD))
        return torch.cat(parts).view(grid.dtype), scales

    def _laid_out(self, grid: torch.Tensor, side: str, run: Run) -> torch.Tensor:
        recipe, style, rows = self.recipes[side == "b"], self.style_rest, grid.dim() - 2
        k_first = side == "b" and (not self.v2 or recipe == "128x128" or self.layout == "pairs")
        if recipe == "tensorwise":
            return placed(grid, Style(gaps=style.gaps), run.rng)
        if recipe == "rowwise":
            if self.form in GROUPED:
                return placed(grid[..., 0], style, run.rng)
            k_first = side == "b"
        elif self.layout == "swizzled":
            return placed(_swizzled(grid)[..., None], DENSE, run.rng)[..., 0]
        elif self.layout == "pairs":
            grid = _padded(grid, 1, 2).unflatten(-1, (-1, 2))
        elif recipe == "128x128":
            grid = _padded(grid, 1, 4) if self.layout == "padded" else grid
            k_first = k_first or (self.v2 and self.recipes[1] != recipe)
        scale = placed(grid, style, run.rng, rows)
        return scale.transpose(rows, rows + 1) if k_first else scale

    def _answer(
        self,
        x: Scaled,
        y: Scaled,
        ends: list[int],
        bias: torch.Tensor | None,
        factor: float,
        is_exact: bool,
        on_hopper: bool,
    ) -> Bounds:
        (m, k), n, span = x.values.shape[-2:], y.values.shape[-2], BLOCKS[self.recipes[1]][1]
        # Scales of 16 or 32 may be applied to the operands, and then no sum is exact.
        roundings = _OTHER_ROUNDINGS + (k // span if is_exact and span >= 128 else k)
        narrow_sum = on_hopper and not is_exact and self.dtypes[0] not in (FP4, BF16)
        count = self.groups if self.form in GROUPED else 1
        is_stacked = self.form in ("k", "stack")
        value, error, offset = torch.zeros(3, count if is_stacked else 1, m, n, dtype=torch.float64)
        for group in range(count):
            part = dict.fromkeys("mnk", slice(None))
            if ends:
                part[self.form] = slice([0, *ends][group], ends[group])
            left, right = (
                Scaled(*((t[group] if t.dim() == 3 else t)[part[rows], part["k"]] for t in side))
                for side, rows in ((x, "m"), (y, "n"))
            )
            where = group % len(value), part["m"], part["n"]
            value[where], error[where] = reference.product(left, right, roundings, narrow_sum)
            if bias is not None:
                offset[where] = bias.double().expand(count, n)[group, part["n"]]
        if not is_stacked:
            value, error, offset = value[0], error[0], offset[0]
        factor = factor if self.out.itemsize == 1 else 1.0
        return reference.finished(value, error, offset, factor, self.out)


def draw_operand(dtype: torch.dtype, shape: tuple[int, ...], coarse: bool) -> torch.Tensor:
    """Coarse values are halves up to 2, whose sums fit 14 bits. Others are any code up to 16."""
    if dtype == FP4:
        return torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8).view(FP4)
    if dtype == BF16:
        return (torch.randint(-4, 5, shape) / 2 if coarse else torch.randn(shape)).to(BF16)
    sizes = reference.table(dtype).abs()
    codes = ((sizes <= 2) & (sizes % 0.5 == 0) if coarse else sizes <= 16).nonzero()[:, 0].byte()
    return codes[torch.randint(len(codes), shape, dtype=torch.int32)].view(dtype)


def draw_grid(recipe: str, stack: tuple[int, ...], rows: int, k: int) -> torch.Tensor:
    """A scale for each block, as (..., rows, K)."""
    height, width = BLOCKS[recipe]
    shape = *stack, -(-rows // height), 1 if recipe == "rowwise" else -(-k // width)
    if width == 32:
        return torch.randint(123, 130, shape, dtype=torch.uint8).view(E8M0)
    if width == 16:
        return torch.randint(0x20, 0x40, shape, dtype=torch.uint8).view(E4M3)
    return torch.rand((1, 1) if recipe == "tensorwise" else shape) * 0.75 + 0.125


def _padded(grid: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    sizes = 0, -grid.shape[-1] % columns, 0, -grid.shape[-2] % rows
    nan = GUARD if grid.itemsize == 1 else torch.nan
    return F.pad(copyable(grid), sizes, value=nan).view(grid.dtype)


def _swizzled(grid: torch.Tensor) -> torch.Tensor:
    """Tiles of 128 rows by 4 blocks, in each of which rows 32 apart are neighbours."""
    whole = copyable(_padded(grid, 128, 4))
    *stack, rows, columns = whole.shape
    tiles = whole.view(*stack, rows // 128, 4, 32, columns // 4, 4)
    return tiles.transpose(-4, -2).flatten(-5).view(grid.dtype)
