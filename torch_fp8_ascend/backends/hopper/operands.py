"""Loads weights through pointers, for tiles so short that instructions set their pace."""

import triton
import triton.language as tl

from torch_fp8_ascend.backends.hopper.ptx import prefetch_to_l2


# fmt: off
@triton.jit
def load_clamped(
    operand: tl.tensor, stride: tl.tensor, row0: tl.tensor, k0: tl.tensor, rows: tl.tensor,
    K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:
    """Rows past the edge repeat the last one. A mask would cost two instructions for each load."""
    row, k = tl.minimum(row0 + tl.arange(0, ROWS), rows - 1), tl.arange(0, COLUMNS)[None, :]
    return tl.load(operand + row[:, None] * stride + k + k0, k < K - k0, 0.0)


@triton.jit
def prefetch_rows(
    operand: tl.tensor, stride: tl.tensor, row0: tl.tensor, k0: tl.tensor, rows: tl.tensor,
    K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    """L2 is coherent, so this is safe even while an earlier kernel still writes the operand."""
    row = tl.minimum(row0 + tl.arange(0, ROWS), rows - 1).to(tl.int64)
    k = tl.minimum(k0 + tl.arange(0, COLUMNS // 128) * 128, K - 1)
    prefetch_to_l2(operand + row[:, None] * stride + k[None, :])
# fmt: on
