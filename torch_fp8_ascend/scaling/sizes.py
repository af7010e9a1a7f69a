"""Questions about sizes and strides that may be symbolic."""

from collections.abc import Sequence
from typing import Any

import torch

# Offsets widen to 64 bits, but row and column numbers stay 32-bit, with room for a last tile.
MAX_DIMENSION = 2**31 - 2**20
ALIGNMENT = 16  # Triton compiles another kernel for an address or a size that is a multiple of this


def holds(condition: Any) -> bool:
    """A symbolic condition adds a guard, and counts as false where it depends on data."""
    if isinstance(condition, bool):
        return condition
    # Imported late: it brings in sympy, which an eager program does not need.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def same_shape(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) == len(other) and all(
        holds(size == expected) for size, expected in zip(shape, other, strict=True)
    )


def may_equal(shape: Sequence[int], other: Sequence[int]) -> bool:
    return len(shape) == len(other) and not any(
        holds(size != expected) for size, expected in zip(shape, other, strict=True)
    )


def require_shape(shape: Sequence[int], accepted: Sequence[Sequence[int]]) -> bool:
    """Whether `shape` is an accepted one. Sizes that depend on data are checked when they exist."""
    if any(same_shape(shape, other) for other in accepted):
        return True
    for other in accepted:
        if may_equal(shape, other):
            for size, expected in zip(shape, other, strict=True):
                torch._check(size == expected)
            return True
    return False


def cdiv(size: int, block: int) -> int:
    return (size + block - 1) // block


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def contiguous_dim(shape: Sequence[int], strides: Sequence[int], preferred: int) -> int | None:
    """The dimension along which a matrix lies in unbroken, disjoint runs, if there is one."""
    for inner in (preferred, 1 - preferred):
        outer = 1 - inner
        unbroken = holds(strides[inner] == 1) or holds(shape[inner] == 1)
        if unbroken and (holds(strides[outer] >= shape[inner]) or holds(shape[outer] == 1)):
            return inner
    return None


def needs_long_offsets(*tensors: torch.Tensor | None) -> bool:
    return any(
        sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
        > MAX_DIMENSION
        for x in tensors
        if x is not None
    )


def outer_stride(matrix: torch.Tensor, k_major: bool = True) -> int:
    """The step between contiguous runs. A lone run reports any stride, so it gets its length."""
    outer, inner = (-2, -1) if k_major else (-1, -2)
    return max(matrix.stride(outer), matrix.shape[inner])
