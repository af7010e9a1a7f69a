"""The ops in float64 NumPy, with a derived bound on each element. Shares no code with them."""

import itertools
from types import SimpleNamespace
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
    if tensor.dtype == torch.float8_e8m0fnu:
        codes = tensor.view(torch.uint8).cpu().numpy()
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127.0))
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


def rows_by_k(operand):
    """The values of an operand whose last dimension is K, with FP4 unpacked."""
    if operand.dtype != torch.float4_e2m1fn_x2:
        return values(operand)
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    codes = operand.view(torch.uint8).cpu().numpy()
    halves = np.stack([codes % 16, codes // 16], -1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
    return np.concatenate([sizes, -sizes])[halves]


def blockwise_sum(x, w, spread_x, spread_w, on_hopper, fast=False, first_k=0):
    """The sum and its error, for operands and per-element scales that are all (rows, K)."""
    k = x.shape[1]
    left, right = x * spread_x, w * spread_w
    error = (k + 4) * FP32_STEP * (abs(left) @ abs(right).T) + k * 2.0**-149
    if on_hopper and k:
        changes = np.diff(np.concatenate([spread_x, spread_w]), axis=1).any(0).nonzero()[0] + 1
        promotions = [] if fast else range(-first_k % 128, k, 128)
        for low, high in itertools.pairwise(sorted({0, *changes, *promotions, k})):
            lost = hopper_truncation(x[:, low:high], w[:, low:high].T, high - low)
            error += lost * np.outer(spread_x[:, low], spread_w[:, low])
    return left @ right.T, error


def finished(value, error, bias, scale_result, out_dtype):
    error = error + 4 * FP32_STEP * (abs(value) + abs(bias))
    applies = scale_result is not None and out_dtype.itemsize == 1
    rescale = values(scale_result).item() if applies else 1.0
    return Expected((value + bias) * rescale, error * abs(rescale), out_dtype)


@np.errstate(invalid="ignore")
def scaled_mm(
    a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False
):
    offset = 0.0 if bias is None else values(bias).reshape(1, -1)
    finish = offset, scale_result, out_dtype or a.dtype
    on_hopper = a.is_cuda and a.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    if hasattr(scale_b, "spread"):  # from tests.blocks
        spreads = scale_a.spread, scale_b.spread
        return finished(
            *blockwise_sum(rows_by_k(a), rows_by_k(b.t()), *spreads, on_hopper), *finish
        )
    x, y, k = values(a), values(b), a.shape[1]
    error = k * FP32_STEP * (abs(x) @ abs(y))
    if on_hopper:
        error += hopper_truncation(x, y, k if use_fast_accum and k <= 32768 else 128)
    scale = values(scale_a).reshape(-1, 1) * values(scale_b).reshape(1, -1) if k else 0.0
    return finished(x @ y * scale, error * abs(scale), *finish)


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
    first = scale_a[0]
    if second_levels := [*scale_a[1:], *scale_b[1:]]:
        first = SimpleNamespace(spread=first.spread * np.prod([x.item() for x in second_levels]))
    return scaled_mm(a, b, first, scale_b[0], bias, None, out_dtype, use_fast_accum)


def grouped_mm(
    a, b, scale_a, scale_b, offs=None, bias=None, scale_result=None, out_dtype=None, fast=False
):
    """Offsets are clamped to be in order and in bounds. What lies past the last one is zero."""
    sides = (rows_by_k(a), scale_a.spread), (rows_by_k(b.mT), scale_b.spread)
    (m, k), n = sides[0][0].shape[-2:], b.shape[-1]
    cut = {(2, 3): 0, (3, 2): 1, (2, 2): 2, (3, 3): None}[a.dim(), b.dim()]
    count = len(a if offs is None else offs)
    if offs is not None:
        ends = np.maximum.accumulate(np.clip([0, *offs.tolist()], 0, (m, n, k)[cut]))
    value, error, offset = np.zeros((3, count if cut in (2, None) else 1, m, n))
    on_hopper = a.is_cuda and a.dtype != torch.float4_e2m1fn_x2
    for group in range(count):
        part = [slice(0, None)] * 3
        if cut is not None:
            part[cut] = slice(ends[group], ends[group + 1])
        (x, spread_x), (w, spread_w) = (
            [(t[group] if t.ndim == 3 else t)[rows, part[2]] for t in side]
            for side, rows in zip(sides, part, strict=False)
        )
        where = group % len(value), *part[:2]
        sums = blockwise_sum(x, w, spread_x, spread_w, on_hopper, fast, part[2].start)
        value[where], error[where] = sums
        if bias is not None:
            offset[where] = np.broadcast_to(values(bias), (count, n))[group, part[1]]
    shape = value.shape[cut in (0, 1) :]
    arrays = (array.reshape(shape) for array in (value, error, offset))
    return finished(*arrays, scale_result, out_dtype or torch.bfloat16)


def grouped_mm_v2(a, b, scale_a, _, __, scale_b, ___, ____, offs=None, bias=None, *rest):
    out_dtype, _, fast = *rest, *(None, (), False)[len(rest) :]
    return grouped_mm(a, b, scale_a[0], scale_b[0], offs, bias, None, out_dtype, fast)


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


def quantize_blocks(x, recipe, dtype):
    """Data, and the plain grid of scales. MX follows the OCP rule, which rounds exponents down."""
    height, width = map(int, recipe.split("x"))
    exact, largest = values(x), FORMATS[dtype][2]
    amax = np.maximum.reduceat(abs(exact), range(0, x.shape[-1], width), -1)
    if height > 1:
        amax = np.maximum.reduceat(amax, range(0, x.shape[-2], height), -2)
    if width == 32:
        with np.errstate(divide="ignore"):
            scale = 2.0 ** np.maximum(np.floor(np.log2(amax)) - np.floor(np.log2(largest)), -127)
    else:
        scale = np.maximum(rounded(amax / largest, torch.float32), 2.0**-126)
    divisor = spread(np.maximum(scale, 2.0**-126), recipe, x.shape)
    return rounded(rounded(exact / divisor, torch.float32), dtype), scale


def spread(grid, recipe, shape):
    height, width = map(int, recipe.split("x"))
    grid = grid.repeat(height, -2) if height > 1 else grid
    return grid.repeat(width, -1)[tuple(map(slice, shape))]


def opcheck(op, *args, **kwargs):
    """Every check of torch.library.opcheck. It compares with allclose, which lacks FP8."""
    stock = torch.allclose

    def allclose(*pair, **options):
        return stock(*(x.view(torch.uint8) if x.itemsize == 1 else x for x in pair), **options)

    with mock.patch("torch.allclose", allclose):
        torch.library.opcheck(op, args, kwargs)
