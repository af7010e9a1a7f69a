"""Narrow formats to and from their bytes, for chips that lack the types.

Shifted into place in an fp16, a code is its value times a power of two, subnormals included.
"""

import torch
import triton
import triton.language as tl


@triton.jit
def decode_e4m3(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16)
    # The sign was extended, and one copy of it is cleared from the top of the exponent.
    small = ((bits << 7) & -0x4001).to(tl.float16, bitcast=True)
    # NaN's code would be 480. Only it overflows here, and infinity times 0 is NaN.
    return (small * 35840.0 * 0.0 + small * 256.0).to(tl.float16)


@triton.jit
def decode_e5m2(codes: tl.tensor) -> tl.tensor:
    return (codes.to(tl.int8, bitcast=True).to(tl.int16) << 8).to(tl.float16, bitcast=True)


@triton.jit
def decode_e2m1(codes: tl.tensor) -> tl.tensor:
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16)
    bits = ((bits & 7) << 9) | ((bits >> 3) << 15)
    return (bits.to(tl.float16, bitcast=True) * 16384.0).to(tl.float16)


@triton.jit
def unchanged(x: tl.tensor) -> tl.tensor:
    return x


def decoder(dtype: torch.dtype, emulated: bool) -> triton.JITFunction:
    """The part that makes values of what a kernel loads from a tensor of this type."""
    by_dtype = {torch.float8_e4m3fn: decode_e4m3, torch.float8_e5m2: decode_e5m2}
    return by_dtype.get(dtype, unchanged) if emulated else unchanged


@triton.jit
def encode(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """The nearest code, ties to even, for fp32 values within LIMIT: 448 is e4m3, 57344 e5m2."""
    KEPT: tl.constexpr = 3 if LIMIT == 448 else 2  # mantissa bits
    FIRST: tl.constexpr = 121 if LIMIT == 448 else 113  # fp32's exponent for its smallest normal
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    # Adding a power of two whose last place is one step of the result lets the adder round.
    exponent = tl.maximum(tl.minimum(size >> 23, 200), FIRST)
    power = (exponent + (23 - KEPT)) << 23
    total = size.to(tl.float32, bitcast=True) + power.to(tl.float32, bitcast=True)
    code = total.to(tl.int32, bitcast=True) - power + ((exponent - FIRST) << KEPT)
    code = tl.minimum(code, 0x7F) | ((bits >> 24) & 0x80)
    if x.shape[0] < 8:  # the 910B narrows integers by transposing, for which it pads to 32 rows
        code = tl.reshape(code, [x.numel // 32, 32])
    return tl.reshape(code.to(tl.uint8), x.shape)


@triton.jit
def saturate(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """What Ascend's FP8 cast does on overflow is unknown, so it never sees one.

    Propagating NaN keeps it visible, and needs less UB there than dropping it.
    """
    return tl.clamp(x, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def downcast(x: tl.tensor, out: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """fp32 values as the pointer `out` stores them. For FP8, LIMIT is its largest value."""
    if LIMIT is not None:
        x = saturate(x, LIMIT)
    if out.dtype.element_ty == tl.uint8:
        stored = encode(x, LIMIT)
    else:
        stored = x.to(out.dtype.element_ty)
    return stored


@triton.jit
def e8m0_halves(codes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two factors of 2**(code - 127), each near its square root. The code 255 is NaN."""
    codes = codes.to(tl.int32)
    half = codes >> 1
    upper = ((half + 64) << 23).to(tl.float32, bitcast=True)
    lower = ((codes - half + 63) << 23).to(tl.float32, bitcast=True)
    return tl.where(codes == 255, float("nan"), upper), lower
