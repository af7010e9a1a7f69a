"""The calls that are timed. bounds.json holds the speed model's bounds on these very calls."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_fp8_ascend.ops.quantize import quantize
from torch_fp8_ascend.scaling.layers import input_recipe

SIZE = 4096  # of N and K, and of M unless the call is a decode
_BF16, _E4M3, _E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2
_GROUPS = 2

Bound = tuple[Callable[..., Any], tuple[Any, ...]]  # a function and its arguments


def _dense(recipe: str, x: torch.Tensor, w: torch.Tensor, dtype: torch.dtype = _E4M3) -> Bound:
    a, scale_a = quantize(x, input_recipe(recipe), dtype)
    b, scale_b = quantize(w, recipe)
    multiply = partial(torch._scaled_mm, out_dtype=_BF16, use_fast_accum=True)
    return multiply, (a, b.t(), scale_a, scale_b.transpose(0, 1))


def _grouped(x: torch.Tensor, w: torch.Tensor) -> Bound:
    a, scale_a = quantize(x, "rowwise")
    b, scale_b = quantize(torch.stack([w] * _GROUPS), "rowwise")
    ends = [len(x) * (group + 1) // _GROUPS for group in range(_GROUPS)]
    offs = torch.tensor(ends, dtype=torch.int32).to(x.device)
    multiply = partial(torch._scaled_grouped_mm, out_dtype=_BF16)
    return multiply, (a, b.mT, scale_a.squeeze(-1), scale_b.squeeze(-1), offs)


def _weight_only(x: torch.Tensor, w: torch.Tensor) -> Bound:
    return torch.ops.fp8_ascend.weight_only_linear, (x, *quantize(w, "rowwise"), None)


def _quantize(x: torch.Tensor, w: torch.Tensor) -> Bound:
    return quantize, (x, "rowwise")


class Work(NamedTuple):
    bind: Callable[[torch.Tensor, torch.Tensor], Bound]  # takes bf16 activations and weights
    rows: int | None = None  # in place of the size, as M
    is_gemm: bool = True

    def operands(self, new: Callable[..., torch.Tensor], size: int) -> list[torch.Tensor]:
        return [new(rows, size, dtype=_BF16) for rows in (self.rows or size, size)]


WORKS = {
    "rowwise": Work(partial(_dense, "rowwise")),
    "128x128": Work(partial(_dense, "128x128")),
    "MX": Work(partial(_dense, "1x32")),
    "e5m2 x e4m3": Work(partial(_dense, "rowwise", dtype=_E5M2)),
    "grouped": Work(_grouped),
    "decode": Work(partial(_dense, "rowwise"), rows=16),
    "weight-only decode": Work(_weight_only, rows=16),
    "quantise": Work(_quantize, is_gemm=False),
}
