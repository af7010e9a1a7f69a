"""Follows the rows and the K of a GEMM operand back through reshapes, permutes and broadcasts.

A tensor gets one label for each dimension. Its ROWS dimensions, in order, flatten to the rows.
"""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fp8_ascend.lowerings.expressions import Axes

Labels = tuple[Axes, ...]


class Unreadable(Exception):
    """This node is not provably a function of the matrix's rows and K."""


def equal(x: Any, y: Any) -> bool:
    return statically_known_true(x == y)


def union(labels: Sequence[Axes]) -> Axes:
    return functools.reduce(operator.or_, labels, Axes.NONE)


def rows_then_k(labels: Labels) -> list[int]:
    """The permutation that puts K last."""
    return sorted(range(len(labels)), key=lambda dim: labels[dim] == Axes.K)


@dataclass
class Matrix:
    rows: Any
    k: Any

    def checked(self, shape: Sequence[Any], labels: Sequence[Axes]) -> Labels:
        """Drops the labels of size-1 dimensions. The rest must span all rows, all K, or none."""
        kept = tuple(Axes.NONE if equal(s, 1) else x for s, x in zip(shape, labels, strict=True))
        for axis, extent in ((Axes.NONE, 1), (Axes.ROWS, self.rows), (Axes.K, self.k)):
            sizes = [size for size, label in zip(shape, kept, strict=True) if label == axis]
            if sizes and not equal(math.prod(sizes), extent):
                raise Unreadable
        if kept.count(Axes.K) > 1:
            raise Unreadable
        return kept

    def broadcast_from(self, shape: Sequence[Any], labels: Labels) -> Labels:
        return self.checked(shape, labels[len(labels) - len(shape) :])

    def reshaped_from(self, shape: Sequence[Any], labels: Labels) -> Labels:
        order = [label for label in labels if label != Axes.NONE]
        source = [Axes.ROWS] * len(shape)
        if Axes.K in order:
            if Axes.K not in (order[0], order[-1]):
                raise Unreadable
            wide = [dim for dim, size in enumerate(shape) if not equal(size, 1)]
            source[wide[-1] if order[-1] == Axes.K else wide[0]] = Axes.K
        return self.checked(shape, source)

    def permuted_from(self, dims: Sequence[int], labels: Labels) -> Labels:
        dims = [dim % len(dims) for dim in dims]
        row_dims = [dim for dim, label in zip(dims, labels, strict=True) if label == Axes.ROWS]
        if row_dims != sorted(row_dims):
            raise Unreadable
        return tuple(labels[dims.index(dim)] for dim in range(len(dims)))

    def reduced_from(self, tensor: torch.Tensor, dims: Sequence[int], labels: Labels) -> Labels:
        """For a reduction along K, or, if its result has no rows, over everything."""
        shape = tensor.shape
        reduced = [d % len(shape) for d in dims or range(len(shape)) if not equal(shape[d], 1)]
        if Axes.K in labels or not reduced:
            raise Unreadable
        # Over everything, any split into rows and K will do: take K to be what is contiguous.
        k_dim = next((d for d in reduced if equal(tensor.stride(d), 1)), reduced[0])
        if Axes.ROWS in labels and len(reduced) > 1:
            raise Unreadable
        return self.checked(shape, [Axes.K if d == k_dim else Axes.ROWS for d in range(len(shape))])

    def lies_in_rows(self, tensor: torch.Tensor, labels: Labels) -> bool:
        """Whether a kernel can address it as row * stride + k, with no copy."""
        dims = [dim for dim in rows_then_k(labels) if labels[dim] != Axes.NONE]
        expected: Any = 1
        for dim in reversed(dims):
            if expected is not None and not equal(tensor.stride(dim), expected):
                return False
            is_k = labels[dim] == Axes.K
            expected = None if is_k else tensor.stride(dim) * tensor.shape[dim]
        return True
