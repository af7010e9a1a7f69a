"""Quantisation in plain PyTorch, with the kernels' bits, for where no kernel can go.

That is a model still on the CPU or the meta device, and an exported graph.
"""

import math

import torch

from torch_fp8_ascend.nn.scheme import scale_shape
from torch_fp8_ascend.scaling.formats import E8M0, FP8_MAX
from torch_fp8_ascend.scaling.formulas import block_maxima, scale_for, spread
from torch_fp8_ascend.scaling.recipes import Recipe

_MANTISSA_BITS = 23
_E8M0_NAN = 255


def quantize(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """What `fp8.quantize` gives for a matrix."""
    amax = block_maxima(x.float().abs(), Recipe(recipe))
    if recipe == "1x32":
        exponent = amax.view(torch.int32) >> _MANTISSA_BITS
        codes = (exponent - int(math.log2(FP8_MAX[dtype]))).clamp(min=0)
        codes = torch.where(amax.isnan(), _E8M0_NAN, codes)
        scale, divisor = codes.to(torch.uint8).view(E8M0), _power_of_two(codes.clamp(min=1))
    else:
        scale = divisor = scale_for(amax, dtype)
    data = cast(x, spread(divisor, Recipe(recipe), x.shape), dtype)
    return data, scale.view(scale_shape(recipe, *x.shape))


def dequantize(data: torch.Tensor, scale: torch.Tensor, recipe: str) -> torch.Tensor:
    return data.float() * spread(scale.float().flatten(1), Recipe(recipe), data.shape)


def cast(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (x.float() / scale).clamp(-FP8_MAX[dtype], FP8_MAX[dtype]).to(dtype)


def rounded_up_to_e8m0(scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One scale in fp32, and as an MX pair. By shifts, since not every NPU can cast e8m0."""
    codes = (scale.view(torch.int32) + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS
    return _power_of_two(codes), codes.to(torch.uint8).repeat(1, 1, 2).view(E8M0)


def _power_of_two(codes: torch.Tensor) -> torch.Tensor:
    return (codes << _MANTISSA_BITS).view(torch.float32)
