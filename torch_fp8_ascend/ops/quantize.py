"""`quantize`, `quantize_with_transpose` and `dequantize`."""

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend import targets
from torch_fp8_ascend.ops import record
from torch_fp8_ascend.ops.layouts import as_rows, copyable, on_device_of, vector
from torch_fp8_ascend.ops.library import define
from torch_fp8_ascend.scaling import quantization
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.formats import SMALLEST_SCALE
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.targets.plan import plan_blocks, plan_rows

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


def _quantize(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> Pair:
    outputs = _empty_quantized(x, recipe, dtype)
    _fill_quantized("quantize", x, recipe, outputs)
    return outputs


def _quantize_with_transpose(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> TwoPairs:
    outputs = _empty_with_transpose(x, recipe, dtype)
    _fill_quantized("quantize_with_transpose", x, recipe, outputs)
    return outputs


def _fill_quantized(op: str, x: torch.Tensor, recipe: str, outputs: Pair | TwoPairs) -> None:
    target = targets.require_target(x.device)
    if Recipe(recipe).span:
        for source, data, scale in zip(
            (x, x.t()) if outputs[2:] else (x,), outputs[::2], outputs[1::2], strict=True
        ):
            _convert(op, Recipe(recipe), source, data, scale)
        return
    if x.numel() == 0:
        for scale in outputs[1::2]:
            scale.fill_(SMALLEST_SCALE)
        return
    # These import Triton.
    from torch_fp8_ascend.kernels.quantize import launch_quantize
    from torch_fp8_ascend.kernels.quantize_transposed import launch_quantize_with_transpose

    rows, tensorwise = as_rows(x), recipe == "tensorwise"
    config = plan_rows(target, rows.shape[1], tensorwise)
    record.note(f"fp8_ascend.{op}", recipe, "triton", f"blocks for {target.name}", config)
    launch = launch_quantize if len(outputs) == 2 else launch_quantize_with_transpose
    with on_device_of(x):
        launch(config, tensorwise, rows, *outputs)


def _dequantize(data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    recipe = quantization.read_dequantize(data, scale, dtype)
    out = data.new_empty(data.shape, dtype=dtype)
    return _convert("dequantize", recipe, data, out, vector(copyable(scale)))


def _cast(x: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return _convert("cast", Recipe.TENSORWISE, x, _empty_cast(x, scale, dtype), vector(scale))


def _convert(
    op: str, recipe: Recipe, x: torch.Tensor, out: torch.Tensor, scale: torch.Tensor
) -> torch.Tensor:
    """One pass from `x` to `out`. Into FP8, block scales are written; all others are read."""
    target = targets.require_target(x.device)
    if out.numel() == 0:
        return out
    # These import Triton.
    from torch_fp8_ascend.kernels.quantize import launch_rescale
    from torch_fp8_ascend.kernels.quantize_blocks import launch_over_blocks

    rows = as_rows(x)
    if recipe.span:
        launch, config = launch_over_blocks, plan_blocks(target, rows.shape[1], recipe)
    else:
        launch, config = launch_rescale, plan_rows(target, rows.shape[1], tensorwise=False)
    record.note(f"fp8_ascend.{op}", recipe.value, "triton", f"blocks for {target.name}", config)
    with on_device_of(x):
        launch(config, recipe, rows, out, scale)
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
