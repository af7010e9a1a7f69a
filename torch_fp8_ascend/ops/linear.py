"""`linear`: a linear layer with a frozen FP8 weight, for a caller that owns the weight."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType

from torch_fp8_ascend import backends
from torch_fp8_ascend.ops import gemv  # noqa: F401  (it defines weight_only_linear)
from torch_fp8_ascend.ops.library import define
from torch_fp8_ascend.ops.quantize import dequantize, quantize
from torch_fp8_ascend.ops.shortcut import is_plain_eager
from torch_fp8_ascend.reference import quantize as reference
from torch_fp8_ascend.runtime.launch_cache import as_one_call
from torch_fp8_ascend.scaling.layers import input_recipe, read_linear
from torch_fp8_ascend.scaling.recipes import Recipe

E4M3, _OPS = torch.float8_e4m3fn, torch.ops.fp8_ascend

# An op, which Inductor leaves whole: its own kernels cannot write e8m0.
define("to_e8m0(Tensor scale) -> (Tensor, Tensor)", *[reference.rounded_up_to_e8m0] * 2)


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    recipe: str | ScalingType | None = None,
    activations: str = "dynamic",
    input_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """x @ (weight * weight_scale).T + bias, in x's dtype. x and the bias get gradients.

    `weight` and `weight_scale` are as `quantize` gives them for an (N, K) weight. With no `recipe`,
    it is read from the scale's shape. `activations` says how x reaches FP8: "dynamic" takes its
    scales from x, "static" uses `input_scale`, and "weight_only" leaves x as it is.
    """
    args = x, weight, weight_scale, bias, recipe, activations, input_scale
    if is_plain_eager(*args) and not _needs_gradient(x, bias):
        return as_one_call(backends.require_target(x.device), _linear, *args)
    return _linear(*args)


def _needs_gradient(x: torch.Tensor, bias: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and (
        x.requires_grad or (bias is not None and bias.requires_grad)
    )


def _linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: str | ScalingType | None,
    activations: str,
    input_scale: torch.Tensor | None,
) -> torch.Tensor:
    name = read_linear(x, weight, weight_scale, recipe, activations, input_scale)
    if name == "tensorwise" and weight_scale.dim() != 2:
        weight_scale = weight_scale.reshape(1, 1)
    if input_scale is not None and input_scale.dim() != 2:
        input_scale = input_scale.reshape(1, 1)
    rows = x.reshape(-1, weight.shape[1])
    args = rows, weight, weight_scale, bias, name, activations, input_scale
    out = _StraightThrough.apply(*args) if _needs_gradient(x, bias) else _product(*args)
    return out.view(*x.shape[:-1], weight.shape[0])


def gemm_arguments(
    rows: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: str,
    input_scale: torch.Tensor | None,
) -> tuple[Any, ...]:
    """What a layer passes to `torch._scaled_mm`, unless it is weight-only."""
    data, scale = _quantize(rows, input_recipe(recipe), input_scale, weight_scale.shape[1:])
    # Block scales move the sum into fp32 at every block anyway.
    fast_accum = recipe in ("tensorwise", "rowwise")
    return data, weight.t(), scale, weight_scale.transpose(0, 1), bias, None, rows.dtype, fast_accum


def _product(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: str,
    activations: str,
    input_scale: torch.Tensor | None,
) -> torch.Tensor:
    x, bias = x.detach(), None if bias is None else bias.detach()
    if activations != "weight_only":
        return torch._scaled_mm(*gemm_arguments(x, weight, weight_scale, bias, recipe, input_scale))
    if x.dtype != torch.float32:
        return _OPS.weight_only_linear(x, weight, weight_scale, bias)
    # The fused kernel multiplies in 16 bits, which would round x.
    weight = dequantize(weight, weight_scale, x.dtype)
    return F.linear(x, weight, None if bias is None else bias.float())


def _quantize(
    rows: torch.Tensor, recipe: str, input_scale: torch.Tensor | None, grid: torch.Size
) -> tuple[torch.Tensor, torch.Tensor]:
    """`grid` is the shape of one row's scales."""
    # Under torch.compile, older versions of torch answer True to is_exporting().
    exporting = torch.compiler._is_exporting_flag
    if input_scale is None and exporting:
        return reference.quantize(rows, Recipe(recipe), E4M3, native=True)
    if input_scale is None:
        return quantize(rows, recipe, E4M3)
    cast = functools.partial(reference.cast, native=True) if exporting else _OPS.cast
    divisor = scale = input_scale
    if recipe == "1x32":
        round_up = reference.rounded_up_to_e8m0 if exporting else _OPS.to_e8m0
        divisor, scale = round_up(scale)
    data = cast(rows, divisor, E4M3)
    # Our kernels take one scale beside rowwise ones, but torch-mlir does not.
    if recipe == "tensorwise" or (recipe == "rowwise" and not exporting):
        return data, scale
    scale = scale.expand(rows.shape[0], *grid)
    return data, scale.contiguous() if exporting else scale


class _StraightThrough(torch.autograd.Function):
    """The gradients of a linear layer with the dequantised weight. Rounding x counts as exact."""

    generate_vmap_rule = True
    forward = staticmethod(_product)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        if inputs[0].requires_grad:
            ctx.save_for_backward(inputs[1], inputs[2])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        of_x = grad @ dequantize(saved[0], saved[1], grad.dtype) if saved else None
        of_bias = grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        return of_x, None, None, of_bias, None, None, None
