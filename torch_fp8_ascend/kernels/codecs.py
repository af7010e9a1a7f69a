"""Narrow formats to and from their bytes, for chips that lack the types. Templates splice these."""

import triton
import triton.language as tl


@triton.jit
def decode(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The exact fp16 value of each code.

    Shifted into place, a code is its value times a power of two, subnormals included.
    """
    bits = codes.to(tl.int8, bitcast=True).to(tl.int16)
    if FORMAT == "e5m2":
        values = (bits << 8).to(tl.float16, bitcast=True)
    elif FORMAT == "e4m3":
        # The sign was extended, and one copy of it is cleared from the top of the exponent.
        small = ((bits << 7) & -0x4001).to(tl.float16, bitcast=True)
        # NaN's code would be 480. Only it overflows here, and infinity times 0 is NaN.
        values = (small * 35840.0 * 0.0 + small * 256.0).to(tl.float16)
    else:
        bits = ((bits & 7) << 9) | ((bits >> 3) << 15)
        values = (bits.to(tl.float16, bitcast=True) * 16384.0).to(tl.float16)
    return values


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
def narrow(x: tl.tensor, out: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """fp32 values as the pointer `out` stores them."""
    if out.dtype.element_ty == tl.uint8:
        stored = encode(x, LIMIT)
    else:
        stored = x.to(out.dtype.element_ty)
    return stored


@triton.jit
def widen(
    x: tl.tensor, w: tl.tensor, FORMAT_X: tl.constexpr, FORMAT_W: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Two operands, as values or codes, in one 16-bit type. Either holds any narrow value."""
    if x.dtype == tl.uint8:
        x = decode(x, FORMAT_X)
    if w.dtype == tl.uint8:
        w = decode(w, FORMAT_W)
    if x.dtype == tl.bfloat16:
        if w.dtype == tl.float8e5:  # on CUDA, the direct cast loses infinities and NaN
            w = w.to(tl.float16)
    else:
        x = x.to(tl.float16)
    return x, w.to(x.dtype)


@triton.jit
def e8m0_halves(codes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two factors of 2**(code - 127), each near its square root. The code 255 is NaN."""
    codes = codes.to(tl.int32)
    half = codes >> 1
    upper = ((half + 64) << 23).to(tl.float32, bitcast=True)
    lower = ((codes - half + 63) << 23).to(tl.float32, bitcast=True)
    return tl.where(codes == 255, float("nan"), upper), lower
