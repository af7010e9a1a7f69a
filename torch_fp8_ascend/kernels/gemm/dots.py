"""acc + x @ w.T, for a block x of A and a block w of B."""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import decode_e2m1
from torch_fp8_ascend.kernels.slots import DECODE_A, DECODE_B


@triton.jit
def fp8_dot(acc: tl.tensor, x: tl.tensor, w: tl.tensor) -> tl.tensor:
    return tl.dot(x, tl.trans(w), acc)


@triton.jit
def mx_dot(
    acc: tl.tensor, x: tl.tensor, w: tl.tensor, codes_x: tl.tensor, codes_w: tl.tensor
) -> tl.tensor:
    FORMAT: tl.constexpr = "e5m2" if w.dtype == tl.float8e5 else "e4m3"
    return tl.dot_scaled(x, codes_x, FORMAT, tl.trans(w), codes_w, FORMAT, acc)


@triton.jit
def upcast(x: tl.tensor, w: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Both in one 16-bit type. Either of those holds any FP8 value."""
    x, w = DECODE_A(x), DECODE_B(w)
    if x.dtype == tl.bfloat16:
        if w.dtype == tl.float8e5:  # Triton's direct cast can lose infinities and NaN
            w = w.to(tl.float16)
    else:
        x = x.to(tl.float16)
    return x, w.to(x.dtype)


@triton.jit
def upcast_dot(acc: tl.tensor, x: tl.tensor, w: tl.tensor) -> tl.tensor:
    left, right = upcast(x, w)
    return tl.dot(left, tl.trans(right), acc)


@triton.jit
def fp4_dot(
    acc: tl.tensor, x: tl.tensor, w: tl.tensor, scale_x: tl.tensor = None, scale_w: tl.tensor = None
) -> tl.tensor:
    """The order of a sum is free, so the even and the odd k are each a product of their own."""
    for shift in tl.static_range(0, 8, 4):
        left, right = decode_e2m1((x >> shift) & 15), decode_e2m1((w >> shift) & 15)
        if scale_x is not None:
            left, right = left * scale_x, right * scale_w
        acc = tl.dot(left, tl.trans(right), acc)
    return acc
