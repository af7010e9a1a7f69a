"""What a graph computes over a (rows, K) matrix, free of its reshapes, permutes and spelling."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily


class Axes(enum.Flag):
    """The directions along which a value varies."""

    NONE = 0
    ROWS = 1
    BLOCKS = 2  # from one block of scales along K to the next
    LANES = 4  # within such a block
    K = BLOCKS | LANES
    BOTH = ROWS | K


@dataclass(frozen=True, eq=False)
class Expr:
    """One operation, with eager's meaning: computed in fp32 or wider, then rounded to `dtype`."""

    op: str
    args: tuple["Expr", ...]
    dtype: torch.dtype
    axes: Axes
    value: Any = None  # a constant's number, or what a leaf stands for


ROW_REDUCTIONS = ("row_amax", "row_sum", "row_mean")
REDUCTIONS = (*ROW_REDUCTIONS, "block_amax", "amax")  # "amax" is over the rows, of a "row_amax"


def walk(roots: Iterable[Expr], seen: dict[Expr, None] | None = None) -> Iterable[Expr]:
    """Each expression under the roots once, after its arguments."""
    seen = {} if seen is None else seen
    for expr in roots:
        if expr not in seen:
            walk(expr.args, seen)
            seen[expr] = None
    return seen


def find(roots: Iterable[Expr], *ops: str) -> list[Expr]:
    return [expr for expr in walk(roots) if expr.op in ops]


def rounded(number: float, dtype: torch.dtype) -> float:
    with unset_fake_temporarily():
        return torch.tensor(number, dtype=dtype, device="cpu").item()
