"""Narrow formats to and from their bytes, for chips that lack the types. Templates splice these."""

import triton
import triton.language as tl


@triton.jit
def decode(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The exact fp16 value of each code.

    Shifted into place, a code is its value times a power of two, subnormals included.
    """
    bits = codes.to(tl.int16)
    if FORMAT == "e5m2":
        values = (bits << 8).to(tl.float16, bitcast=True)
    elif FORMAT == "e4m3":
        size = bits & 0x7F
        bits = (size << 7) | ((bits >> 7) << 15)
        values = bits.to(tl.float16, bitcast=True) * 256.0
        values = tl.where(size == 0x7F, float("nan"), values).to(tl.float16)
    else:
        bits = ((bits & 7) << 9) | ((bits >> 3) << 15)
        values = (bits.to(tl.float16, bitcast=True) * 16384.0).to(tl.float16)
    return values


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
