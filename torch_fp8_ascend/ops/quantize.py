"""`quantize`, `quantize_with_transpose` and `dequantize`."""

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend import backends
from torch_fp8_ascend.ops.library import define
from torch_fp8_ascend.runtime.conversion import convert
from torch_fp8_ascend.runtime.launch_cache import Signature
from torch_fp8_ascend.runtime.strides import vector
from torch_fp8_ascend.scaling import quantization
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.formats import SMALLEST_SCALE, as_bytes
from torch_fp8_ascend.scaling.recipes import Recipe

Pair = tuple[torch.Tensor, torch.Tensor]
TwoPairs = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def quantize(
    x: torch.Tensor, recipe: str | ScalingType, dtype: torch.dtype = torch.float8_e4m3fn
) -> Pair:
    """`(data, scale)` with x ≈ data * scale, ready for `torch._scaled_mm` as A.

    In fp32, scale = max(amax(|x|) / finfo(dtype).max, 2**-126) and data = x / scale, rounded to
    nearest even. "tensorwise" gives a (1, 1) scale, and "rowwise" one for each run along the last
    dimension. "1x128" and "128x128" give one for each block. "1x32" is MXFP8, with e8m0 scales in
    Ascend's layout. For B, quantise an (N, K) weight and pass `data.t(), scale.transpose(0, 1)`.
    """
    return torch.ops.fp8_ascend.quantize.default(x, quantization.recipe_name(recipe), dtype)


def quantize_with_transpose(
    x: torch.Tensor, recipe: str | ScalingType, dtype: torch.dtype = torch.float8_e4m3fn
) -> TwoPairs:
    """`(*quantize(x), *quantize(x.t()))` of a matrix."""
    name = quantization.recipe_name(recipe)
    return torch.ops.fp8_ascend.quantize_with_transpose.default(x, name, dtype)


def dequantize(data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """data * scale in fp32, rounded to `dtype`. Takes what `quantize` gave, or its transposes."""
    if quantization.is_transposed(data, scale):
        return torch.ops.fp8_ascend.dequantize.default(data.t(), scale.transpose(0, 1), dtype).t()
    return torch.ops.fp8_ascend.dequantize.default(data, scale, dtype)


def _empty_quantized(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> Pair:
    quantization.check_quantize(x, recipe, dtype)
    shape = quantization.scale_shape(x.shape, Recipe(recipe))
    scale = x.new_empty(shape, dtype=Recipe(recipe).scale_dtype)
    return x.new_empty(x.shape, dtype=dtype), scale


def _empty_with_transpose(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> TwoPairs:
    if x.dim() != 2:
        raise ScaledMMError(f"x must be a matrix, but got shape {tuple(x.shape)}")
    return *_empty_quantized(x, recipe, dtype), *_empty_quantized(x.t(), recipe, dtype)


def _empty_dequantized(data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    quantization.read_dequantize(data, scale, dtype)
    return data.new_empty(data.shape, dtype=dtype)


def _empty_cast(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    quantization.check_cast(x, scale, dtype)
    return x.new_empty(x.shape, dtype=dtype)


def _quantize(x: torch.Tensor, name: str, dtype: torch.dtype) -> Pair:
    signature = Signature(
        "fp8_ascend.quantize", backends.require_target(x.device), (x, name, dtype)
    )
    if results := signature.replay():
        return results[0], results[1]
    outputs = _empty_quantized(x, name, dtype)
    path, launches = convert("quantize", Recipe(name), x, *outputs)
    signature.remember(name, path, outputs, launches)
    _scale_nothing(x, name, outputs[1])
    return outputs


def _quantize_with_transpose(x: torch.Tensor, name: str, dtype: torch.dtype) -> TwoPairs:
    outputs, recipe = _empty_with_transpose(x, name, dtype), Recipe(name)
    if recipe.span:  # a block and its transpose share no work
        convert("quantize", recipe, x, *outputs[:2])
        convert("quantize", recipe, x.t(), *outputs[2:])
    else:
        convert("quantize_with_transpose", recipe, x, *outputs)
    _scale_nothing(x, name, *outputs[1::2])
    return outputs


def _scale_nothing(x: torch.Tensor, name: str, *scales: torch.Tensor) -> None:
    """An empty tensor or row still has a scale."""
    if x.numel() == 0 and not Recipe(name).span:
        for scale in scales:
            scale.fill_(SMALLEST_SCALE)


def _dequantize(data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    recipe = quantization.read_dequantize(data, scale, dtype)
    out = data.new_empty(data.shape, dtype=dtype)
    convert("dequantize", recipe, data, out, vector(as_bytes(scale)))
    return out


def _cast(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    signature = Signature("fp8_ascend.cast", backends.require_target(x.device), (x, scale, dtype))
    if results := signature.replay():
        return results[0]
    out = _empty_cast(x, scale, dtype)
    path, launches = convert("cast", Recipe.TENSORWISE, x, out, vector(scale))
    signature.remember(Recipe.TENSORWISE.value, path, [out], launches)
    return out


define("cast(Tensor x, Tensor scale, ScalarType dtype) -> Tensor", _cast, _empty_cast)
define(
    "quantize(Tensor x, str recipe, ScalarType dtype) -> (Tensor, Tensor)",
    _quantize,
    _empty_quantized,
)
define(
    "quantize_with_transpose(Tensor x, str recipe, ScalarType dtype)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    _quantize_with_transpose,
    _empty_with_transpose,
)
define(
    "dequantize(Tensor data, Tensor scale, ScalarType dtype) -> Tensor",
    _dequantize,
    _empty_dequantized,
)
