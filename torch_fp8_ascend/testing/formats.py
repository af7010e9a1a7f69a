"""The number formats in float64 NumPy, from their definitions, and the comparison with a bound."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E8M0, FP4 = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16

# Mantissa bits, smallest normal exponent, largest value.
FORMATS = {
    FP32: (23, -126, (2 - 2**-23) * 2.0**127),
    FP16: (10, -14, 65504.0),
    BF16: (7, -126, (2 - 2**-7) * 2.0**127),
    E4M3: (3, -6, 448.0),
    E5M2: (2, -14, 57344.0),
    E8M0: (0, -127, 2.0**127),
    FP4: (1, 0, 6.0),
}


class WrongResult(AssertionError):
    pass


class Expected(NamedTuple):
    value: np.ndarray  # before the final rounding
    error: Any
    dtype: torch.dtype

    @np.errstate(invalid="ignore")
    def ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Rounding is monotonic, so each element lies between the roundings of its bound's ends."""
        error = np.where(np.isfinite(self.value), self.error, 0.0)
        high = -(-self.value - error)  # a sum would turn an exact -0 into 0, which is another code
        return rounded(self.value - error, self.dtype), rounded(high, self.dtype)


@functools.cache
def code_table(dtype: torch.dtype) -> np.ndarray:
    """The value of each code."""
    if dtype == E8M0:
        return np.append(2.0 ** (np.arange(255) - 127.0), np.nan)
    bits, min_exponent, largest = FORMATS[dtype]
    exponent, mantissa = np.divmod(np.arange(8 if dtype == FP4 else 128), 2**bits)
    significand = mantissa / 2**bits + (exponent > 0)
    magnitude = significand * 2.0 ** (np.maximum(exponent, 1) - 1 + min_exponent)
    magnitude[magnitude > largest] = np.nan
    if dtype == E5M2:
        magnitude[0b1111100] = np.inf
    return np.concatenate([magnitude, -magnitude])


def values(tensor: torch.Tensor) -> np.ndarray:
    """FP4 is unpacked along the last dimension."""
    if tensor.itemsize > 1:
        return tensor.detach().cpu().double().numpy()
    codes = tensor.view(torch.uint8).cpu().numpy()
    if tensor.dtype == FP4:
        codes = np.stack([codes % 16, codes // 16], -1).reshape(
            *codes.shape[:-1], 2 * codes.shape[-1]
        )
    return code_table(tensor.dtype)[codes]


@np.errstate(invalid="ignore")
def rounded(x: Any, dtype: torch.dtype) -> np.ndarray:
    """To nearest, ties to even. FP8 saturates; the others overflow to infinity."""
    bits, min_exponent, largest = FORMATS[dtype]
    step = 2.0 ** (np.maximum(np.frexp(x)[1] - 1, min_exponent) - bits)
    x = np.rint(x / step) * step
    return np.where(abs(x) > largest, np.sign(x) * (largest if dtype.itemsize == 1 else np.inf), x)


def assert_matches(actual: torch.Tensor, expected: Expected) -> None:
    found, wanted = (actual.dtype, tuple(actual.shape)), (expected.dtype, expected.value.shape)
    if found != wanted:
        raise WrongResult(f"got {found}, not {wanted}")
    low, high = expected.ends()
    assert_between(values(actual), low, high, is_nan=np.isnan(expected.value))


def assert_between(got: np.ndarray, low: np.ndarray, high: np.ndarray, is_nan: Any = False) -> None:
    """`is_nan` marks the elements that must be NaN instead."""
    wrong = ~np.where(is_nan, np.isnan(got), (low <= got) & (got <= high))
    if wrong.any():
        first = tuple(np.argwhere(wrong)[0].tolist())
        raise WrongResult(
            f"{wrong.sum()} of {wrong.size} elements are wrong; at {first}, "
            f"{got[first]:.9g} is outside [{low[first]:.9g}, {high[first]:.9g}]"
        )
