"""The ops in float64, with a derived bound on each element.

A tensor of block or grouped scales must carry `per_element`: the true scale of each element of its
operand, as (..., rows, K). So the oracle needs to know no layout.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torch_fp8_ascend.testing.formats import (
    BF16,
    E4M3,
    E5M2,
    FORMATS,
    FP32,
    Expected,
    rounded,
    values,
)

FP32_STEP = 2.0**-23  # one operation's relative error, even if it truncates
_ALL = 2**40
# The rows and the columns under one scale.
BLOCKS = {
    "tensorwise": (_ALL, _ALL),
    "rowwise": (1, _ALL),
    "1x128": (1, 128),
    "128x128": (128, 128),
    "1x32": (1, 32),
    "1x16": (1, 16),
}


def per_element(grid: np.ndarray, recipe: str, shape: Sequence[int]) -> np.ndarray:
    height, width = BLOCKS[recipe]
    grid = grid[..., np.arange(shape[-2]) // height, :] if height > 1 else grid
    return grid[..., np.arange(shape[-1]) // width]


@np.errstate(all="ignore")
def quantize(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Data, and a plain grid of scales, by the rules of docs/recipes.md.

    Each step is rounded to fp32. One division rounds the same as it would in fp32 itself.
    """
    exact, largest, (height, width) = np.atleast_1d(values(x)), FORMATS[dtype][2], BLOCKS[recipe]
    if width == _ALL:
        amax = abs(exact).max(-1 if height == 1 else None, keepdims=True, initial=0)
    else:
        amax = np.maximum.reduceat(abs(exact), range(0, x.shape[-1], width), -1)
        amax = np.maximum.reduceat(amax, range(0, x.shape[-2], 128), -2) if height > 1 else amax
    if recipe == "1x32":  # the OCP rule, which rounds exponents down
        exponent = np.minimum(np.floor(np.log2(amax)), 128) - np.floor(np.log2(largest))
        scale = 2.0 ** np.maximum(exponent, -127)
        divisor = np.where(np.isnan(scale), np.inf, np.maximum(scale, 2.0**-126))
    else:
        scale = divisor = np.maximum(rounded(amax / largest, FP32), 2.0**-126)
    divisor = divisor if width == _ALL else per_element(divisor, recipe, x.shape)
    data = rounded(rounded(exact / divisor, FP32), dtype).reshape(x.shape)
    return data, scale.reshape(1, 1) if recipe == "tensorwise" else scale


def folding_error(relative: float) -> float:
    """What a relative error gains when one operand is scaled and rounded to bf16."""
    return (1 + relative) * (2.0**-8 + 2 * FP32_STEP)


@np.errstate(invalid="ignore")
def product(
    x: Any, w: Any, scales_x: Any, scales_w: Any, sums: str = "fp32", first_k: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """The sum and its error, for operands and per-element scales that are all (rows, K).

    `sums` says how a run of products under one scale is added: "exact" where the values allow no
    error, "fp32", or in a narrow accumulator, "promoted" every 128 products or "fast". "folded"
    is "fp32" on operands that were multiplied by their scales and rounded to bf16.
    """
    k, left, right = x.shape[1], x * scales_x, w * scales_w
    scales_x, scales_w = np.broadcast_to(scales_x, x.shape), np.broadcast_to(scales_w, w.shape)
    changes = (
        []
        if sums in ("fp32", "folded")
        else np.diff(np.concatenate([scales_x, scales_w])).any(0).nonzero()[0] + 1
    )
    roundings = len(changes) + 16 if sums == "exact" else k + 4
    relative = roundings * FP32_STEP
    for scales in (scales_x, scales_w) if sums == "folded" else ():
        relative += folding_error(relative) * (scales != 1).any()
    error = relative * (abs(left) @ abs(right).T) + k * 2.0**-149
    if sums in ("promoted", "fast") and k:
        promotions = range(-first_k % 128, k, 128) if sums == "promoted" else ()
        for low, high in itertools.pairwise(sorted({0, *changes, *promotions, k})):
            lost = _truncation(x[:, low:high], w[:, low:high].T)
            error += lost * abs(np.outer(scales_x[:, low], scales_w[:, low]))
    return left @ right.T, error


def _truncation(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A narrow accumulator adds 32 products and its running sum with 13 bits below the largest."""
    error, running = np.zeros((2, a.shape[0], b.shape[1]))
    for start in range(0, a.shape[1], 32):
        x, y = a[:, start : start + 32], b[start : start + 32]
        # A subnormal aligns as the smallest normal would.
        largest = np.outer(abs(x).max(1).clip(2.0**-6), abs(y).max(0).clip(2.0**-6))
        before, running = running, running + x @ y
        error += 34 * 2.0**-13 * np.maximum(largest, np.maximum(abs(before), abs(running)))
    return error


def sums_on(device: torch.device, dtype: torch.dtype, k: int, fast: bool) -> str:
    """On CUDA, FP8 is summed in a narrow accumulator."""
    if device.type != "cuda" or dtype not in (E4M3, E5M2):
        return "fp32"
    return "fast" if fast and k <= 32768 else "promoted"


@np.errstate(invalid="ignore")
def finished(value: Any, error: Any, bias: Any, scale_result: Any, dtype: torch.dtype) -> Expected:
    error = error + 4 * FP32_STEP * (abs(value) + abs(bias))
    factor = (
        values(scale_result).item() if scale_result is not None and dtype.itemsize == 1 else 1.0
    )
    return Expected((value + bias) * factor, error * abs(factor), dtype)


def scaled_mm(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
    sums: str = "",
) -> Expected:
    """A scale may also be an array, with one for each element."""
    sums = sums or sums_on(a.device, a.dtype, a.shape[1], use_fast_accum)
    total = product(values(a), values(b.t()), _scales(scale_a), _scales(scale_b), sums)
    offset = 0.0 if bias is None else values(bias).reshape(1, -1)
    return finished(*total, offset, scale_result, out_dtype or a.dtype)


def grouped_mm(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    offs: Any = None,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: Any = None,
    use_fast_accum: bool = False,
    sums: str = "",
) -> Expected:
    """Offsets are clamped to be in order and in bounds. What lies past the last one is zero."""
    sides = (values(a), _scales(scale_a)), (values(b.mT), _scales(scale_b))
    (m, k), n, count = sides[0][0].shape[-2:], b.shape[-1], len(a if offs is None else offs)
    cut = {(2, 3): 0, (3, 2): 1, (2, 2): 2, (3, 3): None}[a.dim(), b.dim()]
    sums = sums or sums_on(a.device, a.dtype, k, use_fast_accum)
    value, error, offset = np.zeros((3, count if cut in (2, None) else 1, m, n))
    for group in range(count):
        part = [slice(0, None)] * 3
        if cut is not None:
            ends = np.maximum.accumulate(np.clip([0, *offs.tolist()], 0, (m, n, k)[cut]))
            part[cut] = slice(ends[group], ends[group + 1])
        (x, scales_x), (w, scales_w) = (
            [(t[group] if t.ndim == 3 else t)[rows, part[2]] for t in side]
            for side, rows in zip(sides, part, strict=False)
        )
        where = group % len(value), *part[:2]
        value[where], error[where] = product(x, w, scales_x, scales_w, sums, part[2].start)
        if bias is not None:
            offset[where] = np.broadcast_to(values(bias), (count, n))[group, part[1]]
    value, error, offset = (x[0] if cut in (0, 1) else x for x in (value, error, offset))
    return finished(value, error, offset, scale_result, out_dtype or BF16)


def scaled_mm_v2(a: Any, b: Any, *rest: Any, **named: Any) -> Expected:
    scales, (bias, out_dtype, dims, fast) = _read_v2(rest, ("bias", *_LAST_OF_V2), named)
    k_dim_a, k_dim_b = dims or (1, 0)
    a, b = a.movedim(k_dim_a, 1), b.movedim(k_dim_b, 0)
    return scaled_mm(a, b, scales[0], scales[1], bias, None, out_dtype, fast)


def grouped_mm_v2(a: Any, b: Any, *rest: Any, **named: Any) -> Expected:
    scales, (offs, bias, out_dtype, _, fast) = _read_v2(rest, ("offs", "bias", *_LAST_OF_V2), named)
    return grouped_mm(a, b, scales[0], scales[1], offs, bias, None, out_dtype, fast)


_LAST_OF_V2 = "out_dtype", "contraction_dim", "use_fast_accum"


def _read_v2(given: Sequence[Any], names: Sequence[str], named: Any) -> tuple[Any, list[Any]]:
    """The two scales, each times any second level, and the named arguments after them."""
    scales = (_scales(x[0]) * np.prod([y.item() for y in x[1:]]) for x in (given[0], given[3]))
    found = dict(zip(names, given[6:], strict=False)) | named
    return tuple(scales), [found.get(name) for name in names]


def _scales(scale: Any) -> np.ndarray:
    if isinstance(scale, np.ndarray):
        return scale
    return scale.per_element if hasattr(scale, "per_element") else values(scale).reshape(-1, 1)
