"""Loads the scales of ROWS rows of an operand. Only scalars meet `//` and `%`, as Ascend needs.

A scale that is the same all along K is loaded as (scale, row0, rows). One block's along K are
loaded as (scales, row_stride, k_stride, row0, rows, block). Each gives a vector, or a scalar.
"""

import triton
import triton.language as tl


# fmt: off
@triton.jit
def load_tensor_scale(
    scale: tl.tensor, row0: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    return tl.load(scale)


@triton.jit
def load_row_scales(
    scale: tl.tensor, row0: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    row = row0 + tl.arange(0, ROWS)
    return tl.load(scale + row, row < rows, 1.0)


@triton.jit
def load_strided(
    scales: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor, row0: tl.tensor,
    rows: tl.tensor, block: tl.tensor, ROWS: tl.constexpr,
) -> tl.tensor:
    row = row0 + tl.arange(0, ROWS)
    return tl.load(scales + block * k_stride + row * row_stride, row < rows, 0)


@triton.jit
def load_pairs(
    scales: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor, row0: tl.tensor,
    rows: tl.tensor, block: tl.tensor, ROWS: tl.constexpr,
) -> tl.tensor:
    return load_strided(scales + block % 2, row_stride, k_stride, row0, rows, block // 2, ROWS=ROWS)


@triton.jit
def load_swizzled(
    scales: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor, row0: tl.tensor,
    rows: tl.tensor, block: tl.tensor, ROWS: tl.constexpr,
) -> tl.tensor:
    """Rows are padded to 128, so none needs a mask, and those past the end are never stored."""
    scales += swizzled_row(row0, row_stride) + block // 4 * 512 + block % 4
    if ROWS <= 32:
        values = tl.load(scales + tl.arange(0, ROWS) * 16)
    else:
        quarters = tl.arange(0, ROWS // 32)[:, None] * 4
        values = tl.reshape(tl.load(scales + quarters + tl.arange(0, 32)[None, :] * 16), [ROWS])
    return values


@triton.jit
def load_128x128(
    scales: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor, row0: tl.tensor,
    rows: tl.tensor, block: tl.tensor, ROWS: tl.constexpr,
) -> tl.tensor:
    return tl.load(scales + block * k_stride + row0 // 128 * row_stride)


@triton.jit
def load_128x128_unaligned(
    scales: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor, row0: tl.tensor,
    rows: tl.tensor, block: tl.tensor, ROWS: tl.constexpr,
) -> tl.tensor:
    """A group can start inside a block of rows, so its tile can reach into the next."""
    scales += block * k_stride
    first = tl.load(scales + row0 // 128 * row_stride)
    last = (tl.minimum(row0 + ROWS, rows) - 1) // 128
    is_first = row0 + tl.arange(0, ROWS) < last * 128
    return tl.where(is_first, first, tl.load(scales + last * row_stride))


@triton.jit
def load_codes(
    scales: tl.tensor, row_stride: tl.tensor, row0: tl.tensor, k0: tl.tensor, rows: tl.tensor,
    K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The MX scales of a whole [ROWS, COLUMNS] block, as `dot_scaled` takes them."""
    row = row0 + tl.arange(0, ROWS)[:, None]
    block = k0 // 32 + tl.arange(0, COLUMNS // 32)[None, :]
    return tl.load(scales + row * row_stride + block, (row < rows) & (block < K // 32), 127)
# fmt: on


@triton.jit
def swizzled_row(row: tl.tensor, row_stride: tl.tensor) -> tl.tensor:
    return row // 128 * row_stride + row % 32 * 16 + row % 128 // 32 * 4


@triton.jit
def along(scales: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Ready to multiply an accumulator, whose axis 0 has A's rows and axis 1 has B's."""
    if scales.dtype == tl.uint8:  # the 910B converts a column only at 32 times its size
        scales = scales.to(tl.int32)
    if len(scales.shape) == 1:
        scales = tl.expand_dims(scales, 1 - AXIS)
    elif len(scales.shape) == 2:  # computed in a template, as a row or a column
        if scales.shape[1 - AXIS] > 1:
            scales = tl.trans(scales)
    return scales
