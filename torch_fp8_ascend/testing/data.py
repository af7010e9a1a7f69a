"""Draws operands and scales, and lays scales out. Scales are never 1, so a lost one shows."""

import random
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F

from torch_fp8_ascend.testing.buffers import GUARD, raw
from torch_fp8_ascend.testing.formats import E4M3, E8M0, FORMATS, FP4, FP32, code_table
from torch_fp8_ascend.testing.oracle import BLOCKS

# "codes" are any up to 16. "coarse" values are halves up to 2, whose sums are exact even in 14
# bits. A "probe" is coarse too, but reaches every code of B and both ends of the MX range.
Kind = Literal["normal", "codes", "coarse", "probe"]
Sizes = int | range


def size_from(sizes: Sizes, rng: random.Random) -> int:
    return sizes if isinstance(sizes, int) else rng.choice(sizes)


def generator(rng: random.Random) -> np.random.Generator:
    """NumPy's knows nothing of torch's seed, default dtype or default device."""
    return np.random.default_rng(rng.getrandbits(63))


def tensor_of(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    """From values, or from the codes of a one-byte format."""
    tensor = torch.from_numpy(np.asarray(array)).clone(memory_format=torch.contiguous_format)
    return tensor.to(dtype) if tensor.is_floating_point() else tensor.byte().view(dtype)


def operand(
    dtype: torch.dtype, shape: Sequence[int], kind: Kind, rng: random.Random
) -> torch.Tensor:
    draw = generator(rng)
    if dtype == FP4:
        return tensor_of(draw.integers(256, size=(*shape[:-1], shape[-1] // 2)), FP4)
    if kind in ("coarse", "probe"):
        return tensor_of(draw.integers(-4, 5, shape) / 2, dtype)
    if kind == "normal" or dtype.itemsize > 1:
        return tensor_of(draw.standard_normal(shape), dtype)
    return tensor_of(draw.choice((abs(code_table(dtype)) <= 16).nonzero()[0], shape), dtype)


def put_every_code(weight: torch.Tensor) -> None:
    """Each alone in every second row, so that subnormals show."""
    codes = (~np.isinf(code_table(weight.dtype))).nonzero()[0]
    codes = codes[: (weight.shape[-2] + 1) // 2].astype(np.uint8)
    rows, array = 2 * np.arange(len(codes)), raw(weight).numpy()
    array[..., rows, :] = 0
    array[..., rows, rows % weight.shape[-1]] = codes


def hard_values(
    shape: tuple[int, int], recipe: str, narrow: torch.dtype, with_nan: bool, rng: random.Random
) -> np.ndarray:
    """Under a scale of 0.75, or of 1 for MX, the first rows divide into every tie of `narrow`."""
    draw, sizes = generator(rng), code_table(narrow)[:128]
    sizes, x = sizes[np.isfinite(sizes)], draw.standard_normal(shape)
    tied = x[: (len(x) + 1) // 2]
    tied[:] = np.sign(tied) * draw.choice((sizes[1:] + sizes[:-1]) / 2, tied.shape)
    tied[:, ::32] = FORMATS[narrow][2]
    tied *= 1 if recipe == "1x32" else 0.75
    x[-1, -1] = np.nan if with_nan and len(x) > 1 else x[-1, -1]
    return x


def grid(
    recipe: str, shape: Sequence[int], rng: random.Random, exponents: range = range(121, 131)
) -> torch.Tensor:
    """A scale for each block of an operand, as (..., rows, K). `exponents` are e8m0 codes."""
    (height, width), draw, (*stack, rows, k) = BLOCKS[recipe], generator(rng), shape
    size = *stack, -(-rows // height), 1 if recipe == "rowwise" else -(-k // width)
    if width in (16, 32):
        codes, dtype = (exponents, E8M0) if width == 32 else (range(0x08, 0x48), E4M3)
        return tensor_of(draw.integers(codes.start, codes.stop, size), dtype)
    return tensor_of(draw.uniform(0.125, 0.875, (1, 1) if recipe == "tensorwise" else size), FP32)


def padded(scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """To multiples of these, with NaN."""
    sizes = 0, -scales.shape[-1] % columns, 0, -scales.shape[-2] % rows
    nan = GUARD if scales.itemsize == 1 else torch.nan
    return F.pad(raw(scales), sizes, value=nan).view(scales.dtype)


def pairs(scales: torch.Tensor) -> torch.Tensor:
    whole = padded(scales, 1, 2)
    return whole.unflatten(-1, (whole.shape[-1] // 2, 2))


def swizzled(scales: torch.Tensor) -> torch.Tensor:
    """Tiles of 128 rows by 4 blocks, in each of which rows 32 apart are neighbours."""
    whole = raw(padded(scales, 128, 4))
    *stack, rows, columns = whole.shape
    tiles = whole.reshape(*stack, rows // 128, 4, 32, columns // 4, 4)
    return tiles.transpose(-4, -2).flatten(-5).view(scales.dtype)
