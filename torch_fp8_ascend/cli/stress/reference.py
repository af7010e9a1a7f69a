"""The right answers, in float64 on the host. They share no code with the ops."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F

from torch_fp8_ascend.cli.probe_data import WrongResult

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E8M0, FP4 = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

FP32_STEP = 2.0**-23  # one operation's relative error, even if it truncates
# The bits of the mantissa, and the smallest normal exponent.
_FORMATS = {
    FP32: (23, -126),
    FP16: (10, -14),
    BF16: (7, -126),
    E4M3: (3, -6),
    E5M2: (2, -14),
    FP4: (1, 0),
}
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


class Bounds(NamedTuple):
    """The least and the most that each element of a result may be."""

    low: torch.Tensor
    high: torch.Tensor
    dtype: torch.dtype


class Scaled(NamedTuple):
    """An operand as (rows, K), and the scale of each of its elements."""

    values: torch.Tensor
    scales: torch.Tensor


@functools.cache
def table(dtype: torch.dtype) -> torch.Tensor:
    """The value of each code, from the format's definition. What is not finite is NaN."""
    if dtype == E8M0:
        powers = [2.0 ** (code - 127) for code in range(255)]
        return torch.tensor([*powers, torch.nan], dtype=torch.float64)
    (bits, least), sizes = _FORMATS[dtype], []
    for code in range(8 if dtype == FP4 else 128):
        exponent, mantissa = divmod(code, 2**bits)
        size = (mantissa / 2**bits + (exponent > 0)) * 2.0 ** (max(exponent, 1) - 1 + least)
        sizes.append(size if dtype == FP4 or size <= torch.finfo(dtype).max else torch.nan)
    return torch.tensor(sizes + [-size for size in sizes], dtype=torch.float64)


def values(tensor: torch.Tensor) -> torch.Tensor:
    """FP4 is unpacked along the last dimension."""
    if tensor.itemsize > 1:
        return tensor.cpu().double()
    codes = tensor.view(torch.uint8).cpu().int()
    if tensor.dtype == FP4:
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(-2)
    return table(tensor.dtype)[codes]


def _leading_bit(x: torch.Tensor) -> torch.Tensor:
    return (x.view(torch.int64) & (0x7FF << 52)).view(torch.float64)


def rounded(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """To nearest, ties to even. FP8 saturates, and the others overflow to infinity."""
    (bits, least), largest = _FORMATS[dtype], torch.finfo(dtype).max
    step = _leading_bit(x).clamp_(min=2.0**least).mul_(2.0**-bits)
    x = (x / step).round_().mul_(step)
    if dtype.itemsize == 1:
        return x.clamp_(-largest, largest)
    return torch.where(x.abs() > largest, x * torch.inf, x)


def exactly(x: torch.Tensor, dtype: torch.dtype) -> Bounds:
    return Bounds(x, x, dtype)


def spread(grid: torch.Tensor, recipe: str, rows: int, k: int) -> torch.Tensor:
    """The scale of each element, from that of each block."""
    height, width = BLOCKS[recipe]
    return grid.index_select(-2, torch.arange(rows) // height)[..., torch.arange(k) // width]


def product(
    a: Scaled, w: Scaled, roundings: int, narrow_sum: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """a @ w.T, and the error of a sum that rounds to fp32 so many times."""
    left, right = a.values * a.scales, w.values * w.scales
    error = roundings * FP32_STEP * (left.abs() @ right.abs().T)
    if narrow_sum and left.numel() and right.numel():
        error += _truncation(a, w)
    return left @ right.T, error


def _truncation(a: Scaled, w: Scaled) -> torch.Tensor:
    """Hopper adds 32 FP8 products and its running sum with 13 bits below the largest of them.

    Wherever a kernel starts that sum afresh, it is the difference of two prefixes of the whole.
    """
    left, right = (
        F.pad(x.values * x.scales, (0, -x.values.shape[1] % 32)).unflatten(1, (-1, 32))
        for x in (a, w)
    )
    prefixes = (left.transpose(0, 1) @ right.permute(1, 2, 0)).cumsum_(0)
    running = prefixes.amax(0).clamp(min=0) - prefixes.amin(0).clamp(max=0)
    # A subnormal aligns as the smallest normal would.
    largest = torch.outer(*((x.values.abs().clamp(min=2.0**-6) * x.scales).amax(1) for x in (a, w)))
    # A group may start and end inside a step.
    return (len(prefixes) + 2) * 34 * 2.0**-13 * torch.maximum(running, largest)


def finished(
    value: torch.Tensor, error: torch.Tensor, bias: torch.Tensor, factor: float, dtype: torch.dtype
) -> Bounds:
    """Rounding is monotonic, so a result lies between the roundings of its bound's two ends."""
    value, error = value + bias, error + 4 * FP32_STEP * (value.abs() + bias.abs())
    low, high = (rounded(end * factor, dtype) for end in (value - error, value + error))
    return Bounds(low, high, dtype)


def quantized(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
    """The data, and a grid of scales, by the rules of docs/recipes.md."""
    (height, width), (rows, k), largest = BLOCKS[recipe], x.shape[-2:], torch.finfo(dtype).max
    height, width = min(height, rows), k if width == _ALL else width
    padded = F.pad(x.abs(), (0, -k % (64 if width == 32 else width), 0, -rows % height))
    amax = padded.unflatten(-1, (-1, width)).amax(-1).unflatten(-2, (-1, height)).amax(-2)
    if recipe == "1x32":
        top = _leading_bit(torch.tensor(largest, dtype=torch.float64))
        grid = (_leading_bit(amax) / top).clamp(min=2.0**-127)
    else:
        grid = rounded(amax / largest, FP32).clamp(min=2.0**-126)
    return rounded(rounded(x / spread(grid, recipe, rows, k), FP32), dtype), grid


def check(result: torch.Tensor, bounds: Bounds) -> None:
    if (result.dtype, result.shape) != (bounds.dtype, bounds.low.shape):
        raise WrongResult(
            f"got {result.dtype} {tuple(result.shape)}, "
            f"not {bounds.dtype} {tuple(bounds.low.shape)}"
        )
    got = values(result)
    wrong = ~((bounds.low <= got) & (got <= bounds.high))
    if wrong.any():
        first = tuple(wrong.nonzero()[0].tolist())
        raise WrongResult(
            f"{int(wrong.sum())} of {wrong.numel()} elements are wrong; at {first}, "
            f"{got[first]:.9g} is outside [{bounds.low[first]:.9g}, {bounds.high[first]:.9g}]"
        )
