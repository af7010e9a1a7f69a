"""Scales that change along K: loading one step's worth, and applying it. Templates splice these."""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import decode, e8m0_halves


# fmt: off
@triton.jit
def load_column(
    scales: tl.tensor, row0: tl.tensor, rows: tl.tensor, column: tl.tensor,
    stride_row: tl.tensor, stride_k: tl.tensor, ROWS: tl.constexpr, LAYOUT: tl.constexpr,
) -> tl.tensor:
    """One block's scale for each of ROWS rows. Only scalars meet `//` and `%`, as Ascend needs."""
    if LAYOUT == "swizzled":
        # Rows are padded to 128, so none needs a mask, and those past the end are never stored.
        scales += row0 // 128 * stride_row + row0 % 32 * 16 + row0 % 128 // 32 * 4
        scales += column // 4 * 512 + column % 4
        if ROWS <= 32:
            values = tl.load(scales + tl.arange(0, ROWS) * 16)
        else:
            quarters = tl.arange(0, ROWS // 32)[:, None] * 4
            values = tl.reshape(tl.load(scales + quarters + tl.arange(0, 32)[None, :] * 16), [ROWS])
    else:
        if LAYOUT == "pairs":
            scales += column // 2 * stride_k + column % 2
        else:
            scales += column * stride_k
        row = row0 + tl.arange(0, ROWS)
        values = tl.load(scales + row * stride_row, row < rows, 0)
    return values


@triton.jit
def step_scales(
    scales: tl.tensor, row0: tl.tensor, rows: tl.tensor, k0: tl.tensor,
    stride_row: tl.tensor, stride_k: tl.tensor,
    ROWS: tl.constexpr, RECIPE: tl.constexpr, LAYOUT: tl.constexpr, SPREAD: tl.constexpr,
) -> tl.tensor:
    """The scales of the block at k0, ready to broadcast along axis SPREAD of the sum."""
    if RECIPE == "128x128":
        scales += k0 // 128 * stride_k
        value = tl.load(scales + row0 // 128 * stride_row)
        if LAYOUT == "unaligned":  # a group can start inside a block, and so reach into the next
            last = (tl.minimum(row0 + ROWS, rows) - 1) // 128
            row = tl.expand_dims(row0 + tl.arange(0, ROWS), SPREAD)
            value = tl.where(row < last * 128, value, tl.load(scales + last * stride_row))
    else:
        if RECIPE == "1x128":
            column = k0 // 128
        else:
            column = k0 // 32
        value = load_column(scales, row0, rows, column, stride_row, stride_k, ROWS, LAYOUT)
        if RECIPE == "1x32":  # the 910B converts a column only at 32 times its size
            value = value.to(tl.int32)
        value = tl.expand_dims(value, SPREAD)
    return value


@triton.jit
def add_scaled(
    acc: tl.tensor, product: tl.tensor, scale_a: tl.tensor, scale_b: tl.tensor,
    RECIPE: tl.constexpr, MULTIPLY: tl.constexpr,
) -> tl.tensor:
    """acc + product * scale_a * scale_b. A weight-only GEMM has no scale_a."""
    if RECIPE == "1x32":
        # Neither an operand times its scale nor the two scales' product need fit in a float.
        # Taken in halves, each step stays between the product and its scaled value.
        upper_b, lower_b = e8m0_halves(scale_b)
        if scale_a is None:
            acc += product * upper_b * lower_b
        else:
            upper_a, lower_a = e8m0_halves(scale_a)
            halfway = product * upper_b * lower_a
            if MULTIPLY == "widened":  # beside a widening, Ascend cannot compile an outer product
                upper_a = tl.where(halfway == 0.0, 1.0, upper_a)
            acc += halfway * (upper_a * lower_b)
    elif scale_a is None:
        acc += product * scale_b
    else:
        acc += product * (scale_a * scale_b)
    return acc


@triton.jit
def nvfp4_scales(
    scales: tl.tensor, row0: tl.tensor, rows: tl.tensor, k0: tl.tensor, K: tl.tensor,
    stride_row: tl.tensor, stride_k: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, LAYOUT: tl.constexpr,
) -> tl.tensor:
    """The e4m3 scale of each byte of a block. Times an FP4 value, it is exact in fp16."""
    byte = tl.arange(0, BLOCK_K // 2)
    spread = tl.zeros((ROWS, BLOCK_K // 2), tl.float32)
    for part in tl.static_range(BLOCK_K // 16):
        column = tl.minimum(k0 + part * 16, K - 1) // 16  # never the padding
        codes = load_column(scales, row0, rows, column, stride_row, stride_k, ROWS, LAYOUT)
        # A product in fp32, where Ascend can compile neither `where` nor this in fp16.
        covered = ((byte >> 3) == part).to(tl.float32)
        spread += decode(codes, "e4m3").to(tl.float32)[:, None] * covered[None, :]
    return spread.to(tl.float16)


@triton.jit
def mx_codes(
    scales: tl.tensor, row0: tl.tensor, rows: tl.tensor, k0: tl.tensor, K: tl.tensor,
    stride_row: tl.tensor, ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """[ROWS, BLOCK_K / 32] scales for `tl.dot_scaled`, from a tensor that is contiguous along K."""
    row = row0 + tl.arange(0, ROWS)[:, None]
    column = k0 // 32 + tl.arange(0, BLOCK_K // 32)[None, :]
    return tl.load(scales + row * stride_row + column, (row < rows) & (column < K // 32), 127)
# fmt: on
