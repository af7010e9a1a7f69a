"""Draws GEMM calls in each layout of docs/recipes.md."""

import functools
import itertools
import random
from dataclasses import dataclass, fields
from typing import Any, Literal

import numpy as np
import torch

from torch_fp8_ascend.testing import data, oracle
from torch_fp8_ascend.testing.buffers import DENSE, GUARD, Style, blank, placed, raw
from torch_fp8_ascend.testing.case import Case
from torch_fp8_ascend.testing.formats import BF16, E4M3, FP4, FP32, Expected, values

aten, ours = torch.ops.aten, torch.ops.fp8_ascend
# "quantized" quantises A first, and "layer" also ends in a ReLU. The last four are grouped, and
# named for what `offs` divides.
Form = Literal["mm", "out", "gemv", "weight-only", "quantized", "layer", "m", "n", "k", "stack"]
GROUPED: tuple[Form, ...] = ("m", "n", "k", "stack")
LABELS = ("tensorwise", "rowwise", "1x16", "1x32", "1x128", "128x128")  # as torch numbers them


@dataclass(frozen=True)
class Gemms:
    m: data.Sizes
    n: data.Sizes
    k: data.Sizes
    recipes: tuple[str, str] = ("rowwise", "rowwise")
    layouts: tuple[str, str] = ("strided", "strided")  # or "padded", "pairs", "swizzled"
    form: Form = "mm"
    v2: bool = False
    dtypes: tuple[torch.dtype, torch.dtype] = (E4M3, E4M3)
    out: torch.dtype = BF16
    bias: torch.dtype | None = None
    scale_result: bool = False
    second_levels: tuple[bool, bool] = (False, False)  # of NVFP4, in v2
    fast: bool = False
    folded: bool | None = None  # whether fp32 block scales may be; with None, as an NPU plans
    groups: int = 3
    ends: tuple[int, ...] = ()  # of the groups; with none, they are drawn
    styles: tuple[Style, ...] = (DENSE, DENSE)
    style_rest: Style = DENSE

    def __str__(self) -> str:
        chosen = (x.name for x in fields(self) if getattr(self, x.name) != x.default)
        return f"Gemms({', '.join(f'{name}={getattr(self, name)}' for name in chosen)})"

    def draw(self, rng: random.Random, kind: data.Kind = "codes") -> Case:
        size = {name: data.size_from(getattr(self, name), rng) for name in "mnk"}
        ends = self._ends(size, rng)
        a, scales_a, true_a = self._side(0, size["m"], size["k"], ends, kind, rng)
        w, scales_b, true_b = self._side(1, size["n"], size["k"], ends, kind, rng)
        shape = (self.groups, size["n"]) if self.form in GROUPED else (size["n"],)
        bias = self.bias and placed(
            data.operand(self.bias, shape, "normal", rng), self.style_rest, rng
        )
        extra = data.tensor_of(np.array([rng.random() + 0.5]), FP32) if self.scale_result else None
        offs = [torch.from_numpy(np.int32(ends)) if ends else None] * (self.form in GROUPED)
        narrow = a
        if self.form in ("quantized", "layer"):
            codes, scales = oracle.quantize(a, self.recipes[0], self.dtypes[0])
            narrow = data.tensor_of(codes, self.dtypes[0])
            true_a = oracle.per_element(scales, self.recipes[0], a.shape)
        # Scales of 16 or 32 may be applied to the operands, and then no sum is exact.
        is_exact = (
            kind in ("coarse", "probe") and narrow is a and self.recipes[1] not in LABELS[2:4]
        )

        @functools.cache
        def answer(device: torch.device) -> list[Expected]:
            sums = (
                "exact" if is_exact else oracle.sums_on(device, narrow.dtype, size["k"], self.fast)
            )
            sums = "folded" if self._is_folded(device, size["m"]) else sums
            op: Any = oracle.grouped_mm if offs else oracle.scaled_mm
            right = op(narrow, w.mT, true_a, true_b, *offs, bias, extra, self.out, sums=sums)
            return [_after_relu(right) if self.form == "layer" else right]

        op, args = self._call(a, w, scales_a, scales_b, offs, bias, extra)
        out = None
        if self.form == "out":
            stale = blank((size["m"], size["n"]), (size["n"], 1), self.out)
            op, out = op.overloadpacket.out, placed(stale, self.style_rest, rng)
        return Case(op, args, answer, out, extra if self.v2 else None)

    def _is_folded(self, device: torch.device, m: int) -> bool:
        allowed = (self.fast or self.dtypes[0] == BF16) and self.form not in GROUPED
        planned = allowed and device.type == "npu" and m >= 128
        return self.recipes[1] in LABELS[4:] and (planned if self.folded is None else self.folded)

    def _call(
        self, a: Any, w: Any, scales_a: Any, scales_b: Any, offs: Any, bias: Any, extra: Any
    ) -> tuple[Any, tuple[Any, ...]]:
        if self.form == "weight-only":
            return ours.weight_only_linear.default, (a, w, *scales_b, bias)
        if self.form == "gemv":
            op = ours.bf16fp8bf16_fast_gemv if a.dtype == BF16 else ours.fp8fp8bf16_fast_gemv
            return op.default, (a, w, *scales_a, *scales_b)
        if self.form in ("quantized", "layer"):
            return self._layer, (a, w.mT, *scales_b, bias, extra)
        if not self.v2:
            op = aten._scaled_grouped_mm if offs else aten._scaled_mm
            rest = *offs, bias, extra, self.out, self.fast
            return op.default, (a, w.mT, *scales_a, *scales_b, *rest)
        sides = (
            (scales, [LABELS.index(recipe), 0][: len(scales)], [1] * (layout == "swizzled"))
            for scales, recipe, layout in zip(
                (scales_a, scales_b), self.recipes, self.layouts, strict=True
            )
        )
        op = aten._scaled_grouped_mm_v2 if offs else aten._scaled_mm_v2
        return op.default, (a, w.mT, *itertools.chain(*sides), *offs, bias, self.out, [], self.fast)

    def _layer(self, x: torch.Tensor, b: torch.Tensor, *rest: Any) -> torch.Tensor:
        a, scale_a = torch.ops.fp8_ascend.quantize(x, self.recipes[0], self.dtypes[0])
        out = aten._scaled_mm.default(a, b, scale_a, *rest, self.out)
        return out.relu() if self.form == "layer" else out

    def _ends(self, size: dict[str, int], rng: random.Random) -> list[int]:
        """Some groups are empty, and the last may stop short."""
        if self.ends or self.form not in size:
            return list(self.ends)
        length, step = size[self.form], 2 if (self.form, self.dtypes[0]) == ("k", FP4) else 1
        inside = [rng.randrange(0, length + 1, step) for _ in range(self.groups)]
        *ends, last = sorted(rng.choices([0, length, *inside, *inside], k=self.groups))
        return [*ends, rng.choice([last, length])]

    def _side(
        self, side: int, rows: int, k: int, ends: list[int], kind: data.Kind, rng: random.Random
    ) -> tuple[torch.Tensor, list[Any], np.ndarray]:
        """The operand as (..., rows, K), its scales as the call takes them, and their values."""
        recipe, dtype, style = self.recipes[side], self.dtypes[side], self.styles[side]
        stack = (self.groups,) if self.form in ("stack", "nm"[side]) else ()
        shape = *stack, rows, k
        if side == 0 and self.form in ("quantized", "layer"):
            hard = data.hard_values((rows, k), recipe, dtype, recipe != "tensorwise", rng)
            wide = (
                data.tensor_of(hard, BF16)
                if kind == "probe"
                else data.operand(BF16, shape, "normal", rng)
            )
            return placed(wide, style, rng), [], np.ones(1)
        operand = data.operand(dtype, shape, kind, rng)
        if kind == "probe" and side == 1 and dtype != FP4:
            data.put_every_code(operand)
        operand = placed(operand, style, rng, len(stack))
        if dtype.itemsize > 1:
            return operand, [], np.ones(1)
        draw = functools.partial(data.grid, recipe, rng=rng)
        if kind == "probe" and self.dtypes[0].itemsize == 1:  # the two ends of MX's range cancel
            draw = functools.partial(draw, exponents=range(244, 248) if side == 0 else range(4))
        is_swizzled = self.layouts[side] == "swizzled"
        if ends and not stack and (is_swizzled or (self.form, recipe) == ("k", "rowwise")):
            scale, true = self._group_by_group(recipe, rows, k, ends, draw)
            scale = placed(scale, self.style_rest._replace(contiguous="rows"), rng)
        else:
            grid = draw(shape)
            true = np.broadcast_to(oracle.per_element(values(grid), recipe, shape), shape)
            scale = self._laid_out(grid, side, rng)
        vars(scale)["per_element"] = true
        second = [data.grid("tensorwise", (1, 1), rng)[0]] * self.second_levels[side]
        return operand, [scale, *second], true * second[0].item() if second else true

    def _group_by_group(
        self, recipe: str, rows: int, k: int, ends: list[int], draw: Any
    ) -> tuple[torch.Tensor, np.ndarray]:
        """Each group of one matrix has scales of its own, one after another."""
        true, parts = np.zeros((rows, k)), []
        for start, stop in itertools.pairwise([0, *ends]):
            own = true[:, start:stop] if self.form == "k" else true[start:stop]
            grid = draw(own.shape)
            own[:] = oracle.per_element(values(grid), recipe, own.shape)
            parts.append(raw(grid.flatten() if recipe == "rowwise" else data.swizzled(grid)))
        if recipe != "rowwise":  # however short the groups, there must be enough for the whole
            whole = data.swizzled(draw((rows, k))).numel()
            parts.append(parts[0].new_full((max(0, whole - sum(map(len, parts))),), GUARD))
        return torch.cat(parts).view(grid.dtype), true

    def _laid_out(self, grid: torch.Tensor, side: int, rng: random.Random) -> torch.Tensor:
        recipe, layout, style = self.recipes[side], self.layouts[side], self.style_rest
        rows, is_b = grid.dim() - 2, side == 1 and self.form != "weight-only"
        k_first = is_b and (not self.v2 or recipe in ("rowwise", "128x128") or layout == "pairs")
        if recipe == "tensorwise":
            return placed(grid, style._replace(contiguous="rows"), rng)
        if recipe == "rowwise" and self.form in GROUPED:
            return placed(grid[..., 0], style, rng)
        if layout == "swizzled":
            return placed(data.swizzled(grid), Style(guards=style.guards), rng)
        if layout == "pairs":
            grid = data.pairs(grid)
        elif recipe == "128x128":
            grid = data.padded(grid, 1, 4) if layout == "padded" else grid
            k_first |= side == 0 and self.v2 and self.recipes[1] != recipe
        scale = placed(grid, style, rng, rows)
        return scale.transpose(rows, rows + 1) if k_first else scale


def _after_relu(right: Expected) -> Expected:
    low, high = (np.maximum(end, 0) for end in right.ends())
    return Expected((low + high) / 2, (high - low) / 2, right.dtype)
