"""Quantisation in plain torch ops, with the kernels' bits.

It serves the last path, a model on the CPU or the meta device, and an exported graph. With
`native`, it uses torch's FP8 casts, which an exported graph needs and a 910B lacks.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from torch_fp8_ascend.reference import codecs
from torch_fp8_ascend.scaling.formats import E8M0, FP8_MAX, SMALLEST_SCALE
from torch_fp8_ascend.scaling.quantization import scale_shape
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv

_EXPONENT_STEP = 2**23  # in the bits of an fp32
_E8M0_NAN = 255


def quantize(
    x: torch.Tensor, recipe: Recipe, dtype: torch.dtype, native: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """`x` is a matrix or a stack."""
    amax = _block_maxima(x.float().abs(), recipe)
    if recipe is Recipe.BLOCK_1X32:
        exponent = amax.view(torch.int32) // _EXPONENT_STEP
        codes = (exponent - int(math.log2(FP8_MAX[dtype]))).clamp(min=0)
        codes = torch.where(amax.isnan(), _E8M0_NAN, codes)
        scale, divisor = codes.to(torch.uint8).view(E8M0), _power_of_two(codes.clamp(min=1))
    else:
        scale = divisor = scale_for(amax, dtype)
    data = cast(x, _per_element(divisor, recipe, x.shape), dtype, native)
    return data, scale.view(scale_shape(x.shape, recipe))


def scale_for(amax: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Some devices divide by a Python number through its reciprocal, which rounds differently.
    return (amax / torch.full_like(amax, FP8_MAX[dtype])).clamp(min=SMALLEST_SCALE)


def cast(
    x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype, native: bool = False
) -> torch.Tensor:
    quotient, limit = x.float() / scale, FP8_MAX[dtype]
    return quotient.clamp(-limit, limit).to(dtype) if native else codecs.encode(quotient, dtype)


def dequantize(data: torch.Tensor, scale: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """In fp32."""
    values = codecs.decode(data, data.dtype)
    height = cdiv(data.shape[-2], 128) if recipe is Recipe.BLOCK_128X128 else data.shape[-2]
    for factor in codecs.factors(scale, recipe.scale_dtype):
        shape = (1, 1) if recipe is Recipe.TENSORWISE else (*data.shape[:-2], height, -1)
        values = values * _per_element(factor.reshape(shape), recipe, data.shape)
    return values


def rounded_up_to_e8m0(scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """One scale in fp32, and as an MX pair. By its bits, since not every NPU can cast e8m0."""
    codes = (scale.view(torch.int32) + (_EXPONENT_STEP - 1)) // _EXPONENT_STEP
    return _power_of_two(codes), codes.to(torch.uint8).repeat(1, 1, 2).view(E8M0)


def _power_of_two(codes: torch.Tensor) -> torch.Tensor:
    return (codes * _EXPONENT_STEP).view(torch.float32)


def _block_maxima(sizes: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """The largest under each scale, as (..., rows, blocks)."""
    if not recipe.span:
        return sizes.amax(-1 if recipe is Recipe.ROWWISE else [*range(sizes.dim())], keepdim=True)
    whole = 64 if recipe is Recipe.BLOCK_1X32 else 128  # MX scales come in pairs
    amax = F.pad(sizes, (0, -sizes.shape[-1] % whole)).unflatten(-1, (-1, recipe.span)).amax(-1)
    if recipe is Recipe.BLOCK_128X128:
        return F.pad(amax, (0, 0, 0, -amax.shape[-2] % 128)).unflatten(-2, (-1, 128)).amax(-2)
    return amax


def _per_element(grid: torch.Tensor, recipe: Recipe, shape: Sequence[int]) -> torch.Tensor:
    """Scales of (..., rows, blocks), repeated so that they broadcast over data of `shape`."""
    if recipe is Recipe.BLOCK_128X128:
        grid = grid.repeat_interleave(128, -2)[..., : shape[-2], :]
    return grid.repeat_interleave(recipe.span, -1)[..., : shape[-1]] if recipe.span else grid
