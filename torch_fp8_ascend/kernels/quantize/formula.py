"""Quantisation, as every Triton kernel and template computes it.

In fp32, scale = max(amax / LIMIT, 2**-126) and data = fp8(x / scale). MX has a formula of its own.
"""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import downcast
from torch_fp8_ascend.kernels.slots import DIVIDE


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """|x| as integers. They order as the values do, with NaN on top, where tl.max would drop it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def largest_partial(partials: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The maximum of what each program of an earlier kernel found, as a [1, 1] block."""
    index = tl.arange(0, BLOCK)[None, :]
    return tl.max(tl.load(partials + index, index < count, 0), 1, keep_dims=True)


@triton.jit
def scale_for(amax: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """`amax` is an fp32 value, or its bits."""
    scale = tl.div_rn(amax.to(tl.float32, bitcast=True), LIMIT)
    return tl.where(scale < 2.0**-126, 2.0**-126, scale)


@triton.jit
def mx_scale_for(amax_bits: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The e8m0 code floor(log2(amax)) - floor(log2(LIMIT)) + 127, and the factor for the data."""
    code = tl.maximum((amax_bits >> 23) - (8 if LIMIT == 448 else 15), 0)
    # The code 0 stands for a subnormal fp32, and torchao divides by 2**-126 in its place.
    factor = ((254 - tl.maximum(code, 1)) << 23).to(tl.float32, bitcast=True)
    is_nan = amax_bits > 0x7F800000
    return tl.where(is_nan, 255, code).to(tl.uint8), tl.where(is_nan, 0.0, factor)


@triton.jit
def mx_scale_by_bits(amax_bits: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The same with no `where`, which Ascend would move after the broadcast, to every element."""
    code = tl.maximum((amax_bits >> 23) - (8 if LIMIT == 448 else 15), 0)
    nan = (0x7F800000 - amax_bits) >> 31  # all ones, or none
    factor = ((254 - tl.maximum(code, 1)) << 23) & (nan ^ -1)
    return (code | (nan & 255)).to(tl.uint8), factor.to(tl.float32, bitcast=True)


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """An error of one ulp can change an FP8 code."""
    return tl.div_rn(x, y)


@triton.jit
def to_fp8(x: tl.tensor, scale: tl.tensor, data: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return downcast(DIVIDE(x, scale), data, LIMIT=LIMIT)
