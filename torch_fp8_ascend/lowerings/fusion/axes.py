"""Follows the rows and the K of a GEMM operand back through reshapes, permutes and broadcasts.

A tensor gets one label for each dimension. Its ROWS dimensions, in order, flatten to the rows.
For block scales, K may also stand as BLOCKS and LANES, and BLOCKS may share the last of the ROWS.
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
from torch_fp8_ascend.scaling.sizes import cdiv

Labels = tuple[Axes, ...]
ROW_BLOCKS = Axes.ROWS | Axes.BLOCKS


class Unreadable(Exception):
    """This node is not provably a function of the matrix's rows and K."""


def require(condition: object) -> None:
    if not condition:
        raise Unreadable


def equal(x: Any, y: Any) -> bool:
    return statically_known_true(x == y)


def union(labels: Sequence[Axes]) -> Axes:
    return functools.reduce(operator.or_, labels, Axes.NONE)


def rows_then_k(labels: Labels) -> list[int]:
    """The permutation that puts K last."""
    return sorted(range(len(labels)), key=lambda dim: (labels[dim] & Axes.K).value)


def lies_in_rows(tensor: torch.Tensor, labels: Labels) -> bool:
    """Whether a kernel can address it as row * stride + k, with no copy."""
    dims = [dim for dim in rows_then_k(labels) if labels[dim] != Axes.NONE]
    if union(labels) & Axes.K not in (Axes.NONE, Axes.K):
        return False
    expected: Any = 1
    for dim in reversed(dims):
        if expected is not None and not equal(tensor.stride(dim), expected):
            return False
        ends_k = Axes.BLOCKS in labels[dim]
        expected = None if ends_k else tensor.stride(dim) * tensor.shape[dim]
    return True


def lies_in_columns(tensor: torch.Tensor, labels: Labels) -> bool:
    is_matrix = labels in ((Axes.ROWS, Axes.K), (Axes.K, Axes.ROWS))
    return is_matrix and equal(tensor.stride(labels.index(Axes.ROWS)), 1)


@dataclass
class Matrix:
    rows: Any
    k: Any
    span: int = 0  # the elements that share a scale, where scales change along K

    def __eq__(self, other: Any) -> bool:
        """With no guard on a dynamic size."""
        return all(map(equal, vars(self).values(), vars(other).values()))

    def checked(self, shape: Sequence[Any], labels: Sequence[Axes]) -> Labels:
        """Drops the labels of size-1 dimensions. The rest must span all rows, all K, or none."""
        kept = tuple(Axes.NONE if equal(s, 1) else x for s, x in zip(shape, labels, strict=True))
        blocks = cdiv(self.k, self.span or 1)
        extents = {Axes.ROWS: self.rows, Axes.K: self.k, Axes.BLOCKS: blocks, Axes.LANES: self.span}
        extents |= {Axes.NONE: 1, ROW_BLOCKS: self.rows * blocks}
        for axis in set(kept) & extents.keys():
            sizes = [size for size, label in zip(shape, kept, strict=True) if label == axis]
            require(equal(math.prod(sizes), extents[axis]))
        require(all(sum(part in x for x in kept) <= 1 for part in (Axes.BLOCKS, Axes.LANES)))
        return kept

    def of_rows(self, shape: Sequence[Any], last: Axes = Axes.K) -> Labels:
        """For a tensor whose leading dimensions are the rows."""
        return self.checked(shape, [*[Axes.ROWS] * (len(shape) - 1), last])

    def of_mx_scale(self, shape: Sequence[Any]) -> Labels:
        """Its blocks come in pairs, and the last may be padding."""
        return *self.of_rows([*shape[:-2], 1])[:-1], Axes.BLOCKS, Axes.BLOCKS

    def broadcast_from(self, shape: Sequence[Any], labels: Labels) -> Labels:
        return self.checked(shape, labels[len(labels) - len(shape) :])

    def reshaped_from(self, shape: Sequence[Any], labels: Labels) -> Labels:
        order = [label for label in labels if label != Axes.NONE]
        source = [Axes.ROWS] * len(shape)
        wide = [dim for dim, size in enumerate(shape) if not equal(size, 1)]
        along_k = union(order) & Axes.K
        if along_k and rows_then_k(tuple(order)) != list(range(len(order))):
            require(order[0] == along_k)
            source[wide[0]] = along_k
        elif along_k == Axes.K and not (self.span and equal(shape[wide[-1]], self.span)):
            source[wide[-1]] = Axes.K
        elif along_k:
            if Axes.LANES in along_k:
                source[wide.pop()] = Axes.LANES
            if Axes.BLOCKS in along_k:
                alone = equal(shape[wide[-1]], cdiv(self.k, self.span))
                source[wide[-1]] = Axes.BLOCKS if alone else ROW_BLOCKS
        return self.checked(shape, source)

    def permuted_from(self, dims: Sequence[int], labels: Labels) -> Labels:
        dims = [dim % len(dims) for dim in dims]
        row_dims = [dim for dim, label in zip(dims, labels, strict=True) if label == Axes.ROWS]
        require(row_dims == sorted(row_dims))
        return tuple(labels[dims.index(dim)] for dim in range(len(dims)))

    def reduced_from(self, tensor: torch.Tensor, dims: Sequence[int], labels: Labels) -> Labels:
        """For a reduction along K or within its blocks, or if no rows remain, over everything."""
        shape = tensor.shape
        reduced = [d % len(shape) for d in dims or range(len(shape)) if not equal(shape[d], 1)]
        require(reduced and Axes.LANES not in union(labels))
        if Axes.BLOCKS in union(labels):
            kept = iter(label for label in labels if label)
            source = [
                Axes.LANES if dim in reduced else Axes.NONE if equal(size, 1) else next(kept)
                for dim, size in enumerate(shape)
            ]
            return self.checked(shape, source)
        # Over everything, any split into rows and K will do: take K to be what is contiguous.
        k_dim = next((d for d in reduced if equal(tensor.stride(d), 1)), reduced[0])
        require(Axes.ROWS not in labels or len(reduced) == 1)
        return self.checked(shape, [Axes.K if d == k_dim else Axes.ROWS for d in range(len(shape))])
