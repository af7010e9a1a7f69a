"""Loads a [ROWS, COLUMNS] block of an operand, with zeros past its edges.

Ascend moves a block straight into L1 only if its last axis has a compile-time stride of 1 and its
address holds no `%`. So each layout loads in memory order, and edges are masked.
"""

import triton
import triton.language as tl


# fmt: off
@triton.jit
def load_k_major(
    operand: tl.tensor, stride: tl.tensor, row0: tl.tensor, k0: tl.tensor, rows: tl.tensor,
    K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:
    row, k = row0 + tl.arange(0, ROWS), k0 + tl.arange(0, COLUMNS)
    mask = (row[:, None] < rows) & (k[None, :] < K)
    return tl.load(operand + row[:, None] * stride + k[None, :], mask, 0.0)


@triton.jit
def load_mn_major(
    operand: tl.tensor, stride: tl.tensor, row0: tl.tensor, k0: tl.tensor, rows: tl.tensor,
    K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:
    row, k = row0 + tl.arange(0, ROWS), k0 + tl.arange(0, COLUMNS)
    mask = (k[:, None] < K) & (row[None, :] < rows)
    return tl.trans(tl.load(operand + k[:, None] * stride + row[None, :], mask, 0.0))
# fmt: on


@triton.jit
def seek(operand: tl.tensor, stride: tl.tensor, offset: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What a load must be given to find the matrix at `offset`."""
    return operand + offset, stride
