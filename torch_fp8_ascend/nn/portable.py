"""Quantisation in plain PyTorch, with the kernels' bits, for where no kernel can go.

That is a model still on the CPU or the meta device, and an exported graph.
"""

import math

import torch
import torch.nn.functional as F

from torch_fp8_ascend.nn.scheme import scale_shape
from torch_fp8_ascend.scaling.formats import E8M0, FP8_MAX, SMALLEST_SCALE

_BLOCKS = {"1x128": (1, 128), "128x128": (128, 128), "1x32": (1, 32)}
_MANTISSA_BITS = 23
_E8M0_NAN = 255


def quantize(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """What `fp8.quantize` gives for a matrix."""
    amax = _amax(x.float().abs(), recipe)
    if recipe == "1x32":
        exponent = amax.view(torch.int32) >> _MANTISSA_BITS
        codes = (exponent - int(math.log2(FP8_MAX[dtype]))).clamp(min=0)
        codes = torch.where(amax.isnan(), _E8M0_NAN, codes)
        scale, divisor = codes.to(torch.uint8).view(E8M0), _power_of_two(codes.clamp(min=1))
    else:
        scale = divisor = scale_for(amax, dtype)
    return cast(x, _over_elements(divisor, recipe, x.shape), dtype), scale


def dequantize(data: torch.Tensor, scale: torch.Tensor, recipe: str) -> torch.Tensor:
    return data.float() * _over_elements(scale.float(), recipe, data.shape)


def cast(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (x.float() / scale).clamp(-FP8_MAX[dtype], FP8_MAX[dtype]).to(dtype)


def scale_for(amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # CUDA would multiply by the reciprocal of a Python number, which rounds differently.
    return (amax / amax.new_full((), FP8_MAX[dtype])).clamp(min=SMALLEST_SCALE)


def rounded_up_to_e8m0(scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One scale in fp32, and as an MX pair. By shifts, since not every NPU can cast e8m0."""
    codes = (scale.view(torch.int32) + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS
    return _power_of_two(codes), codes.to(torch.uint8).repeat(1, 1, 2).view(E8M0)


def _power_of_two(codes: torch.Tensor) -> torch.Tensor:
    return (codes << _MANTISSA_BITS).view(torch.float32)


def _amax(magnitudes: torch.Tensor, recipe: str) -> torch.Tensor:
    if recipe not in _BLOCKS:
        return magnitudes.amax(1 if recipe == "rowwise" else (0, 1), keepdim=True)
    (rows, k), (height, width) = magnitudes.shape, _BLOCKS[recipe]
    grid = scale_shape(recipe, rows, k)
    across = grid[1] * (2 if recipe == "1x32" else 1)
    padded = F.pad(magnitudes, (0, across * width - k, 0, grid[0] * height - rows))
    return padded.view(grid[0], height, across, width).amax((1, 3)).view(grid)


def _over_elements(scale: torch.Tensor, recipe: str, shape: torch.Size) -> torch.Tensor:
    if recipe not in _BLOCKS:
        return scale
    height, width = _BLOCKS[recipe]
    spread = scale.flatten(1).repeat_interleave(height, 0).repeat_interleave(width, 1)
    return spread[: shape[0], : shape[1]]
