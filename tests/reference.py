"""The ops in float64 NumPy, with a derived bound on each element. Shares no code with them."""

from typing import NamedTuple
from unittest import mock

import numpy as np
import torch

# Mantissa bits, smallest normal exponent, largest value.
FORMATS = {
    torch.float32: (23, -126, float(np.finfo(np.float32).max)),
    torch.float16: (10, -14, 65504.0),
    torch.bfloat16: (7, -126, (2 - 2**-7) * 2.0**127),
    torch.float8_e4m3fn: (3, -6, 448.0),
    torch.float8_e5m2: (2, -14, 57344.0),
}
FP32_STEP = 2.0**-23  # one operation's relative error, even if it truncates


class Expected(NamedTuple):
    value: np.ndarray  # before the final rounding
    error: np.ndarray
    dtype: torch.dtype


def fp8_table(dtype):
    """The value of each of the 256 codes, from the format's definition."""
    bits, min_exponent, largest = FORMATS[dtype]
    exponent, mantissa = np.divmod(np.arange(128), 2**bits)
    significand = mantissa / 2**bits + (exponent > 0)
    magnitude = significand * 2.0 ** (np.maximum(exponent, 1) - 1 + min_exponent)
    magnitude[magnitude > largest] = np.nan
    if dtype == torch.float8_e5m2:
        magnitude[0b1111100] = np.inf
    return np.concatenate([magnitude, -magnitude])


def values(tensor):
    if tensor.dtype.itemsize == 1:
        return fp8_table(tensor.dtype)[tensor.view(torch.uint8).cpu().numpy()]
    return tensor.detach().cpu().double().numpy()


@np.errstate(invalid="ignore")
def rounded(x, dtype):
    """To nearest, ties to even. FP8 saturates; the others overflow to infinity."""
    bits, min_exponent, largest = FORMATS[dtype]
    step = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, min_exponent) - bits)
    x = np.rint(x / step) * step
    return np.where(abs(x) > largest, np.sign(x) * (largest if dtype.itemsize == 1 else np.inf), x)


def hopper_truncation(a, b, promote_every):
    """Hopper adds 32 FP8 products and its running sum with 13 bits below the largest of them."""
    error = np.zeros((a.shape[0], b.shape[1]))
    for start in range(0, a.shape[1], 32):
        if start % promote_every == 0:
            running = np.zeros_like(error)
        x, y = a[:, start : start + 32], b[start : start + 32]
        # A subnormal aligns as the smallest normal would.
        product = np.outer(abs(x).max(1).clip(2.0**-6), abs(y).max(0).clip(2.0**-6))
        before, running = running, running + x @ y
        error += 34 * 2.0**-13 * np.maximum(product, np.maximum(abs(before), abs(running)))
    return error


@np.errstate(invalid="ignore")
def scaled_mm(
    a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False
):
    out_dtype = out_dtype or a.dtype
    x, y, k = values(a), values(b), a.shape[1]
    error = k * FP32_STEP * (abs(x) @ abs(y))
    if a.is_cuda and a.itemsize == 1:
        error += hopper_truncation(x, y, k if use_fast_accum and k <= 32768 else 128)
    scale = values(scale_a).reshape(-1, 1) * values(scale_b).reshape(1, -1) if k else 0.0
    offset = 0.0 if bias is None else values(bias).reshape(1, -1)
    value = x @ y * scale
    error = error * abs(scale) + 4 * FP32_STEP * (abs(value) + abs(offset))
    rescale = values(scale_result).item() if scale_result is not None else 1.0
    if out_dtype.itemsize > 1:
        rescale = 1.0
    return Expected((value + offset) * rescale, error * abs(rescale), out_dtype)


def scaled_mm_v2(
    a,
    b,
    scale_a,
    recipe_a,
    swizzle_a,
    scale_b,
    recipe_b,
    swizzle_b,
    bias,
    out_dtype,
    contraction_dim=(),
    use_fast_accum=False,
):
    k_dim_a, k_dim_b = contraction_dim or (1, 0)
    a, b = a.movedim(k_dim_a, 1), b.movedim(k_dim_b, 0)
    return scaled_mm(a, b, scale_a[0], scale_b[0], bias, None, out_dtype, use_fast_accum)


@np.errstate(invalid="ignore")
def assert_matches(actual, expected):
    """Rounding is monotonic, so each element lies between the roundings of its bound's ends."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.value.shape)
    got = values(actual)
    error = np.where(np.isfinite(expected.value), expected.error, 0.0)
    low, high = (rounded(expected.value + sign * error, expected.dtype) for sign in (-1, 1))
    right = np.where(np.isnan(expected.value), np.isnan(got), (low <= got) & (got <= high))
    if not right.all():
        first = tuple(np.argwhere(~right)[0].tolist())
        raise AssertionError(
            f"{(~right).sum()} of {right.size} elements are wrong; "
            f"at {first}, {got[first]} is outside [{low[first]}, {high[first]}]"
        )


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(values(actual), values(expected))


def quantize(x, rowwise, dtype):
    """In float64, rounding to fp32 after each step. One division rounds the same either way."""
    exact, largest = np.atleast_1d(values(x)), FORMATS[dtype][2]
    amax = abs(exact).max(-1 if rowwise else None, keepdims=True, initial=0)
    scale = np.maximum(rounded(amax / largest, torch.float32), 2.0**-126)
    with np.errstate(invalid="ignore"):
        data = rounded(rounded(exact / scale, torch.float32), dtype)
    return data.reshape(x.shape), scale if rowwise else scale.reshape(1, 1)


def opcheck(op, *args, **kwargs):
    """Every check of torch.library.opcheck. It compares with allclose, which lacks FP8."""
    stock = torch.allclose

    def allclose(*pair, **options):
        return stock(*(x.view(torch.uint8) if x.itemsize == 1 else x for x in pair), **options)

    with mock.patch("torch.allclose", allclose):
        torch.library.opcheck(op, args, kwargs)
