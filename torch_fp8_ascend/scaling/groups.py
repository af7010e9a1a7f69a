"""Reads how a grouped call divides its operands."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.errors import ScaledMMError, check_dtype
from torch_fp8_ascend.scaling.layouts import Side
from torch_fp8_ascend.scaling.sizes import require_shape

Cut = Literal["m", "n", "k"] | None
_CUT_BY_RANKS: dict[tuple[int, int], Cut] = {(2, 3): "m", (3, 2): "n", (2, 2): "k", (3, 3): None}


@dataclass(frozen=True)
class Groups:
    count: int
    cut: Cut  # the dimension along which `offs` gives each group's end

    def is_stacked(self, side: str) -> bool:
        """Whether "a", "b" or "out" has a matrix for each group."""
        return self.cut in {"a": ("n", None), "b": ("m", None), "out": ("k", None)}[side]

    def place(self, side: Side) -> Side:
        if self.is_stacked(side.name):
            return replace(side, stack=(self.count,), groups=self.count)
        return replace(side, cut="k" if self.cut == "k" else "rows", groups=self.count)


def read_groups(call: Call[torch.Tensor]) -> Groups:
    a, b, offs = call.a, call.b, call.offs
    shapes = f"shapes {tuple(a.shape)} and {tuple(b.shape)}"
    if (a.dim(), b.dim()) not in _CUT_BY_RANKS:
        raise ScaledMMError(f"mat_a and mat_b must each be 2-D or 3-D, but got {shapes}")
    cut = _CUT_BY_RANKS[a.dim(), b.dim()]
    if (offs is None) != (cut is None):
        needed = "None" if cut is None else "given"
        raise ScaledMMError(f"offs must be {needed} for operands of {shapes}")
    counts = {name: x.shape[0] for name, x in (("mat_a", a), ("mat_b", b)) if x.dim() == 3}
    if offs is not None:
        check_dtype("offs", offs.dtype, (torch.int32,))
        if offs.dim() != 1:
            raise ScaledMMError(f"offs must be 1-D, but got shape {tuple(offs.shape)}")
        counts["offs"] = offs.shape[0]
    first, *rest = counts.values()
    if rest and not require_shape([first], [rest]):
        raise ScaledMMError(
            f"{' and '.join(counts)} must have the same number of groups, "
            f"but got {first} and {rest[0]}"
        )
    return Groups(first, cut)
