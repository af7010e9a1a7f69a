"""Quantisation, as every Triton kernel and template computes it.

In fp32, scale = max(amax / LIMIT, 2**-126) and data = fp8(x / scale). MX has a formula of its own.
"""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import downcast
from torch_fp8_ascend.kernels.slots import DIVIDE, MX_SCALE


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


@triton.jit
def quantize_spans(
    x: tl.tensor, out: tl.tensor, SPAN: tl.constexpr, LIMIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Data as `out` stores it, and a scale for each SPAN elements of a row. A SPAN of 32 is MX."""
    spans = tl.reshape(x, [x.numel // SPAN, SPAN])
    largest = tl.max(magnitude_bits(spans), 1)
    if SPAN == 32:
        scales, factor = MX_SCALE(largest, LIMIT=LIMIT)
        data = downcast(spans * factor[:, None], out, LIMIT=LIMIT)
    else:
        scales = scale_for(largest, LIMIT=LIMIT)
        data = to_fp8(spans, scales[:, None], out, LIMIT=LIMIT)
    return tl.reshape(data, x.shape), tl.reshape(scales, [x.shape[0], x.shape[1] // SPAN])


# For a GEMM's epilogue. After a bitcast there, one of a 950's two vector cores does the work of
# both, in the main loop too. So these have none.


@triton.jit
def largest_magnitude(x: tl.tensor) -> tl.tensor:
    """Along the last axis. The sum is 0, or else the NaN that tl.max drops."""
    size = tl.abs(x)
    return tl.max(size, -1) + tl.sum(tl.minimum(size, 0.0, propagate_nan=tl.PropagateNan.ALL), -1)


@triton.jit
def mx_scale_by_floats(amax: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """As `mx_scale_for`. Rounding to bf16 makes a power of two exact."""
    TOP: tl.constexpr = 8 if LIMIT == 448 else 15
    bounded = tl.minimum(tl.maximum(amax, 2.0 ** (TOP - 126)), 3.4e38)
    nearest = tl.floor(tl.log(bounded) * 1.442695 + 0.5)
    factor = tl.exp((TOP - nearest) * 0.693147).to(tl.bfloat16).to(tl.float32)
    is_below = tl.where(amax * factor < 2.0**TOP, 1.0, 0.0)
    code = nearest - is_below + (127 - TOP)
    factor = tl.minimum(factor + factor * is_below, 2.0**126)
    code = tl.where(amax >= 0.0, code, 255.0).to(tl.int32).to(tl.uint8)
    return code, tl.where(amax >= 0.0, factor, 0.0)
