"""Checks a call and reads it into the one description that eager, fake and Inductor share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_fp8_ascend.scaling import recipes
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.errors import ScaledMMError, check_devices, check_dtype
from torch_fp8_ascend.scaling.formats import FP8_DTYPES, OUTPUT_DTYPES, WIDE_DTYPES
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import MAX_DIMENSION, holds, require_shape


@dataclass
class Operand:
    dtype: torch.dtype
    k_dim: int  # the dimension that is summed over
    recipe: Recipe


@dataclass
class Gemm:
    """out[M, N] = (A * scale_a) @ (B * scale_b) + bias, summed over K."""

    m: int
    n: int
    k: int
    a: Operand
    b: Operand
    out_dtype: torch.dtype
    fast_accum: bool

    @property
    def recipe(self) -> str:
        a, b = self.a.recipe.value, self.b.recipe.value
        return a if a == b else f"{a} by {b}"


def describe(call: Call[torch.Tensor], out: torch.Tensor | None = None) -> Gemm | None:
    """The GEMM that a call asks for, or None if its recipe is one that we do not serve."""
    _check_devices(call, out)
    out_dtype = resolve_out_dtype(call, out)
    for name, operand in (("mat_a", call.a), ("mat_b", call.b)):
        if operand.dim() != 2:
            raise ScaledMMError(f"{name} must be a matrix, but got shape {tuple(operand.shape)}")
    if call.a.dtype == call.b.dtype == torch.float4_e2m1fn_x2:
        return None
    check_dtype("mat_a", call.a.dtype, FP8_DTYPES)
    check_dtype("mat_b", call.b.dtype, FP8_DTYPES)
    check_dtype("out_dtype" if out is None else "out", out_dtype, OUTPUT_DTYPES)
    k_dim_a, k_dim_b = _contraction_dims(call.contraction_dim)
    m, n, k = _sizes(call.a, call.b, k_dim_a, k_dim_b)
    _check_bias_and_scale_result(call, n)

    if call.scaling_a.labels is not None:
        labelled = recipes.read_labels("a", call.scaling_a)
        labelled += recipes.read_labels("b", call.scaling_b)
        if any(recipe not in recipes.SERVED for recipe in labelled):
            if (k_dim_a, k_dim_b) != (1, 0):  # the stock kernels would ignore it
                raise ScaledMMError(
                    f"contraction_dim must be (1, 0) with block scales, "
                    f"but got {tuple(call.contraction_dim)}"
                )
            return None
    try:
        a = Operand(call.a.dtype, k_dim_a, recipes.read_recipe("a", call.scaling_a, m, k_dim_a))
        b = Operand(call.b.dtype, k_dim_b, recipes.read_recipe("b", call.scaling_b, n, k_dim_b))
    except ScaledMMError:
        scales = call.scaling_a.tensors[0], call.scaling_b.tensors[0]
        if call.scaling_a.labels is None and recipes.is_blockwise_v1(*scales, m, n, k):
            return None
        raise
    return Gemm(m, n, k, a, b, out_dtype, call.fast_accum)


def resolve_out_dtype(call: Call[torch.Tensor], out: torch.Tensor | None) -> torch.dtype:
    if out is None:
        return call.out_dtype or call.a.dtype
    if call.out_dtype not in (None, out.dtype):
        raise ScaledMMError(f"out must be {call.out_dtype}, as out_dtype says, but got {out.dtype}")
    return out.dtype


def _check_devices(call: Call[torch.Tensor], out: torch.Tensor | None) -> None:
    check_devices(
        ("mat_a", call.a),
        ("mat_b", call.b),
        *(("scale_a", scale) for scale in call.scaling_a.tensors),
        *(("scale_b", scale) for scale in call.scaling_b.tensors),
        ("bias", call.bias),
        ("scale_result", call.scale_result),
        ("out", out),
    )


def _contraction_dims(dims: Sequence[int]) -> tuple[int, int]:
    if not dims:
        return 1, 0
    if len(dims) != 2 or any(not -2 <= dim <= 1 for dim in dims):
        raise ScaledMMError(
            f"contraction_dim must name one dimension of each matrix, but got {tuple(dims)}"
        )
    return dims[0] % 2, dims[1] % 2


def _sizes(a: torch.Tensor, b: torch.Tensor, k_dim_a: int, k_dim_b: int) -> tuple[int, int, int]:
    m, n, k = a.shape[1 - k_dim_a], b.shape[1 - k_dim_b], a.shape[k_dim_a]
    if not require_shape([k], [[b.shape[k_dim_b]]]):
        raise ScaledMMError(
            f"mat_a and mat_b shapes cannot be multiplied: dimension {k_dim_a} of "
            f"{tuple(a.shape)} must equal dimension {k_dim_b} of {tuple(b.shape)}"
        )
    check_dimensions(m, n, k)
    return m, n, k


def check_dimensions(*sizes: int) -> None:
    if any(isinstance(size, int) and size > MAX_DIMENSION for size in sizes):
        raise ScaledMMError(
            f"a matrix may be at most {MAX_DIMENSION} long or wide, but got {sizes}"
        )


def _check_bias_and_scale_result(call: Call[torch.Tensor], n: int) -> None:
    if call.bias is not None:
        check_dtype("bias", call.bias.dtype, WIDE_DTYPES)
        if not require_shape([call.bias.numel()], [[n]]):
            raise ScaledMMError(
                f"bias must have N = {n} elements, but got shape {tuple(call.bias.shape)}"
            )
    if call.scale_result is not None:
        check_dtype("scale_result", call.scale_result.dtype, (torch.float32,))
        if not holds(call.scale_result.numel() == 1):
            raise ScaledMMError(
                f"scale_result must have one element, "
                f"but got shape {tuple(call.scale_result.shape)}"
            )
