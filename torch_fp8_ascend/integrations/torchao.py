"""torchao's FP8 recipes on our kernels, in place of its CUDA checks and its own kernels.

Each hook takes torchao's function, and then its arguments. patches.py says where it goes.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType

from torch_fp8_ascend import backends, patches
from torch_fp8_ascend.ops import overrides
from torch_fp8_ascend.ops.linear import linear
from torch_fp8_ascend.ops.quantize import quantize
from torch_fp8_ascend.patches import Hook
from torch_fp8_ascend.reference.quantize import cast, scale_for

E4M3, BF16, MX = torch.float8_e4m3fn, torch.bfloat16, ScalingType.BlockWise1x32
Pair = tuple[torch.Tensor, torch.Tensor]


@functools.cache
def install() -> None:
    patches.hook_into_torchao(
        check_hardware=_check_hardware,
        is_hopper=lambda stock: stock() or _has_fp8(),
        has_mx_kernels=_HasMxKernels,
        inference_linear=_inference_linear,
        inference_block_gemm=_block_gemm,
        block_gemm=_training_block_gemm,
        rows_by_blocks=_blocks("1x128"),
        columns_by_blocks=_blocks("1x128", transpose_before=True, transpose_after=True),
        transpose_by_blocks=_blocks("1x128", transpose_before=True),
        weight_by_blocks=_blocks("128x128"),
        weight_transpose_by_blocks=_blocks("128x128", transpose_after=True),
        mx_rows=_mx_rows,
        mx_columns=_mx_columns,
        mx_gemm=_mx_gemm,
        mx_experts_forward=_mx_experts(lambda weight_t: weight_t.mT),
        mx_experts_input_gradient=_mx_experts(lambda weight_t: weight_t),
        mx_experts_weight_gradient=_mx_experts_weight_gradient,
        expert_rows=_expert_rows,
        expert_columns=_expert_columns,
        expert_transposes=_expert_transposes,
        expert_groups=_expert_groups,
    )


def _where_enabled(ours: Callable[..., Any]) -> Hook:
    """The hook that calls `ours` if the first argument is on an enabled device."""

    def hook(stock: Hook, x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return (ours if _has_fp8_on(x.device) else stock)(x, *args, **kwargs)

    return hook


# Hardware checks. They name no device, and a model may be quantised on the host and then moved.


def _has_fp8() -> bool:
    return any(_has_fp8_on(torch.device(name, 0)) for name in overrides.installed())


@torch.compiler.assume_constant_result
def _has_fp8_on(device: torch.device) -> bool:
    target = backends.target_for(device) if overrides.is_installed(device.type) else None
    if target and target.fp8 == "emulated":
        raise RuntimeError(
            f"torchao's FP8 recipes need a chip with FP8 casts, and the {target.name} has none: "
            f"train in bf16, and use fp8.nn.convert(model, activations='weight_only') to infer"
        )
    return target is not None


def _check_hardware(stock: Hook, granularities: Any) -> None:
    try:
        stock(granularities)
    except AssertionError:  # an unknown granularity is a ValueError
        if not _has_fp8():
            raise


class _HasMxKernels:
    """It stands in for a flag, and follows `enable` and `disable`."""

    def __init__(self, stock: bool) -> None:
        self.stock = stock

    def __bool__(self) -> bool:
        return self.stock or _has_fp8()


# Inference


def _inference_linear(stock: Hook, x: Any, weight_t: Any, bias: Any = None) -> torch.Tensor:
    """torchao would expand a weight-only layer's whole weight on every call."""
    is_plain = type(x) is torch.Tensor and overrides.is_installed(x.device.type)
    if is_plain and weight_t.dim() == 2 and weight_t.act_quant_kwargs is None:
        k, n = weight_t.shape
        recipes = {(k, n): "tensorwise", (k, 1): "rowwise", (128, 1): "1x128"}
        if recipe := recipes.get(tuple(weight_t.block_size)):
            weight = weight_t.qdata.t(), weight_t.scale.t()
            return linear(x, *weight, bias, recipe=recipe, activations="weight_only")
    return stock(x, weight_t, bias)


@_where_enabled
def _block_gemm(x: Any, x_scale: Any, weight: Any, weight_scale: Any, block_size: int) -> Any:
    x_scale = x_scale.reshape(len(x), x.shape[1] // block_size)
    return torch._scaled_mm(x, weight.t(), x_scale, weight_scale.t(), out_dtype=BF16)


# Blockwise training


def _training_block_gemm(stock: Hook, *, use_triton: bool, mat_a: Any, **operands: Any) -> Any:
    use_triton = use_triton and not overrides.is_installed(mat_a.device.type)
    return stock(use_triton=use_triton, mat_a=mat_a, **operands)


def _blocks(recipe: str, transpose_before: bool = False, transpose_after: bool = False) -> Hook:
    def ours(x: torch.Tensor, block_size: int) -> Pair:
        data, scale = quantize(x.t() if transpose_before else x, recipe)
        return (data.t(), scale.t()) if transpose_after else (data, scale)

    return _where_enabled(ours)


# MXFP8


def _to_mx(x: Any, mode: Any) -> Pair:
    """Data, and (..., K / 32) scales. Our kernel has the rule FLOOR, and torchao has the others."""
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode, to_mx

    if isinstance(x, MXTensor):
        return x.qdata, x.scale
    if (mode := ScaleCalculationMode(mode)) is ScaleCalculationMode.FLOOR:
        data, pairs = quantize(x, "1x32")
        return data, pairs.flatten(-2)[..., : (x.shape[-1] + 31) // 32]
    scale, data = to_mx(x.contiguous(), E4M3, 32, mode)
    return data, scale


@_where_enabled
def _mx_rows(x: torch.Tensor, inner_block_size: int, scaling_mode: str) -> Pair:
    if inner_block_size != 32:
        raise ValueError(f"an MX block must have 32 elements, but got {inner_block_size}")
    return _to_mx(x, scaling_mode)


def _mx_columns(stock: Hook, x: Any, *args: Any) -> Any:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor

    block_size, elem_dtype, hp_dtype, preference, _, mode = args
    if not overrides.is_installed(x.device.type) or (block_size, elem_dtype) != (32, E4M3):
        return stock(x, *args)
    return MXTensor(*_to_mx(x.t(), mode), E4M3, 32, hp_dtype, preference, None, False)


def _mx_gemm(stock: Hook, a: Any, b: Any, aten_op: Any, bias: Any = None) -> torch.Tensor:
    """torchao would swizzle the scales, which costs launches and keeps the 950's MX cube idle."""
    if overrides.is_installed(a.device.type) and all(map(_is_plain_mxfp8, (a, b))):
        scales = a.scale, MX, b.scale.t(), MX
        return F.scaled_mm(a.qdata, b.qdata, *scales, bias=bias, output_dtype=BF16)
    return stock(a, b, aten_op, bias)


def _is_plain_mxfp8(x: Any) -> bool:
    if getattr(x, "elem_dtype", None) != E4M3 or x.kernel_preference.name != "AUTO":
        return False
    return x.block_size == 32 and not x.is_swizzled_scales


def _mx_grouped(a: Any, b_t: Any, offs: Any, out_dtype: torch.dtype, mode: Any) -> torch.Tensor:
    (a, scale_a), (b_t, scale_b) = _to_mx(a, mode), _to_mx(b_t, mode)
    scales = scale_a, MX, scale_b, MX
    grouped_mm = F.scaled_grouped_mm  # type: ignore[attr-defined]
    return grouped_mm(a, b_t.mT, *scales, offs=offs, output_dtype=out_dtype)


def _mx_experts(along_k: Callable[[torch.Tensor], torch.Tensor]) -> Hook:
    def ours(x: Any, weight_t: Any, offs: Any, block_size: int, out_dtype: Any, mode: Any) -> Any:
        return _mx_grouped(x, along_k(weight_t), offs, out_dtype, mode)

    return _where_enabled(ours)


@_where_enabled
def _mx_experts_weight_gradient(
    grad: Any, x: Any, offs: Any, block_size: int, out_dtype: Any, mode: Any, is_wide: bool
) -> torch.Tensor:
    grad, x = (y.dequantize(y.orig_dtype) if hasattr(y, "qdata") else y for y in (grad, x))
    if is_wide:
        return torch._grouped_mm(grad.t(), x, offs=offs, out_dtype=out_dtype).mT
    return _mx_grouped(grad.t(), x.t(), offs, out_dtype, mode).mT


# Rowwise training of experts. torchao's scales are the reciprocals of ours.


@_where_enabled
def _expert_rows(x: torch.Tensor, output_dtype: torch.dtype, **_: Any) -> Pair:
    data, scale = quantize(x, "rowwise", output_dtype)
    return data, scale.reciprocal()


@_where_enabled
def _expert_columns(weight_t: torch.Tensor, output_dtype: torch.dtype, **_: Any) -> Pair:
    data, scale = quantize(weight_t.mT, "rowwise", output_dtype)
    return data.mT, scale.reciprocal().mT


@_where_enabled
def _expert_transposes(weight_t: torch.Tensor, output_dtype: torch.dtype, **_: Any) -> Pair:
    data, scale = quantize(weight_t, "rowwise", output_dtype)
    return data.mT, scale.reciprocal().squeeze(-1)


@_where_enabled
def _expert_groups(grad: Any, x: Any, offs: Any, dtype: torch.dtype, **_: Any) -> tuple[Any, ...]:
    """A scale for each column of each group. torchao's kernel needs fp64, which Ascend lacks."""
    rows = torch.arange(len(x), dtype=offs.dtype, device=x.device)
    groups = torch.searchsorted(offs, rows, right=True)  # rows past the last offset make one more
    by_group = functools.partial(_quantize_by_group, groups=groups, count=len(offs), dtype=dtype)
    return *by_group(grad), *by_group(x)


def _quantize_by_group(x: torch.Tensor, groups: torch.Tensor, count: int, dtype: Any) -> Pair:
    amax = x.new_zeros(count + 1, x.shape[1], dtype=torch.float32)
    amax = amax.scatter_reduce(0, groups[:, None].expand_as(x), x.abs().float(), "amax")
    scale = scale_for(amax, dtype)
    data = cast(x.t().contiguous(), scale[groups].t(), dtype, native=True).contiguous()
    return data.t(), scale[:count].reciprocal().flatten()
