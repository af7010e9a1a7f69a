"""`quantize`, `quantize_with_transpose` and `dequantize`."""

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend import targets
from torch_fp8_ascend.ops import record
from torch_fp8_ascend.ops.layouts import as_rows, on_device_of, vector
from torch_fp8_ascend.ops.library import define
from torch_fp8_ascend.scaling import quantization
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.formats import SMALLEST_SCALE
from torch_fp8_ascend.targets.plan import plan_rows

Pair = tuple[torch.Tensor, torch.Tensor]
TwoPairs = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def quantize(
    x: torch.Tensor, recipe: str | ScalingType, dtype: torch.dtype = torch.float8_e4m3fn
) -> Pair:
    """`(data, scale)` with x ≈ data * scale, ready for `torch._scaled_mm` as A.

    In fp32, scale = max(amax(|x|) / finfo(dtype).max, 2**-126) and data = x / scale, rounded to
    nearest even. "tensorwise" gives a (1, 1) scale, and "rowwise" one for each run along the last
    dimension. For B, quantise an (N, K) weight and pass `data.t(), scale.t()`.
    """
    return torch.ops.fp8_ascend.quantize.default(x, quantization.recipe_name(recipe), dtype)


def quantize_with_transpose(
    x: torch.Tensor, recipe: str | ScalingType, dtype: torch.dtype = torch.float8_e4m3fn
) -> TwoPairs:
    """`(*quantize(x), *quantize(x.t()))` of a matrix, with one pass writing both copies."""
    name = quantization.recipe_name(recipe)
    return torch.ops.fp8_ascend.quantize_with_transpose.default(x, name, dtype)


def dequantize(data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """data * scale in fp32, rounded to `dtype`. Takes what `quantize` gave, or its transposes."""
    if quantization.is_transposed(data, scale):
        return torch.ops.fp8_ascend.dequantize.default(data.t(), scale.t(), dtype).t()
    return torch.ops.fp8_ascend.dequantize.default(data, scale, dtype)


def _empty_quantized(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> Pair:
    quantization.check_quantize(x, recipe, dtype)
    scale = x.new_empty(quantization.scale_shape(x.shape, recipe), dtype=torch.float32)
    return x.new_empty(x.shape, dtype=dtype), scale


def _empty_with_transpose(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> TwoPairs:
    if x.dim() != 2:
        raise ScaledMMError(f"x must be a matrix, but got shape {tuple(x.shape)}")
    return *_empty_quantized(x, recipe, dtype), *_empty_quantized(x.t(), recipe, dtype)


def _empty_dequantized(data: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    quantization.read_dequantize(data, scale, dtype)
    return data.new_empty(data.shape, dtype=dtype)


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
    recipe = quantization.read_dequantize(data, scale, dtype).value
    target = targets.require_target(data.device)
    out = data.new_empty(data.shape, dtype=dtype)
    if out.numel() == 0:
        return out
    from torch_fp8_ascend.kernels.quantize import dequantize_kernel, launch_over_rows

    rows = as_rows(data)
    config = plan_rows(target, rows.shape[1], tensorwise=False)
    record.note("fp8_ascend.dequantize", recipe, "triton", f"blocks for {target.name}", config)
    with on_device_of(data):
        launch_over_rows(
            dequantize_kernel, config, rows, out=out, scale=vector(scale), RECIPE=recipe
        )
    return out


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
