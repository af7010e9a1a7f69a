"""Reads the arguments of FBGEMM's decode ops, and of a weight-only linear layer, as a GEMM."""

import math
from collections.abc import Sequence

import torch

from torch_fp8_ascend.scaling.call import Call, Scaling
from torch_fp8_ascend.scaling.describe import Gemm, Operand, check_bias, check_dimensions
from torch_fp8_ascend.scaling.errors import ScaledMMError, check_devices, check_dtype, one_of
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.quantization import read_grid
from torch_fp8_ascend.scaling.recipes import Recipe, Shape, is_single
from torch_fp8_ascend.scaling.sizes import require_shape


def bind_gemv(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor | None, w_scale: torch.Tensor
) -> Call[torch.Tensor]:
    scalings = Scaling([] if x_scale is None else [x_scale]), Scaling([w_scale])
    return Call(x, w, *scalings, None, None, torch.bfloat16, (1, 1), False)


def bind_weight_only(
    x: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor, bias: torch.Tensor | None
) -> Call[torch.Tensor]:
    return Call(x, w, Scaling([]), Scaling([w_scale]), bias, None, x.dtype, (1, 1), False)


def describe_gemv(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor | None, w_scale: torch.Tensor
) -> Gemm:
    """x is (..., K) and w is (N, K). With no scale, x is bf16."""
    check_devices(("x", x), ("w", w), ("x_scale", x_scale), ("w_scale", w_scale))
    check_dtype("x", x.dtype, (torch.bfloat16,) if x_scale is None else FP8_DTYPES)
    m, n, k = _sizes(x, w)
    recipe_b = _tensor_or_rows("w_scale", w_scale, [(n,), (n, 1), (1, n)])
    recipe_a = recipe_b
    if x_scale is not None:
        recipe_a = _tensor_or_rows(
            "x_scale", x_scale, [(m,), (*x.shape[:-1], 1), tuple(x.shape[:-1])]
        )
    a, b = Operand(x.dtype, 1, Grid(recipe_a)), Operand(w.dtype, 1, Grid(recipe_b))
    return Gemm(m, n, k, a, b, torch.bfloat16, fast_accum=False)


def describe_weight_only(
    x: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor, bias: torch.Tensor | None
) -> Gemm:
    """x is (..., K), and `w` and `w_scale` are as `quantize` gives them for an (N, K) weight."""
    check_devices(("x", x), ("w", w), ("w_scale", w_scale), ("bias", bias))
    check_dtype("x", x.dtype, (torch.bfloat16, torch.float16))
    m, n, k = _sizes(x, w)
    check_bias(bias, n)
    a = Operand(x.dtype, 1, Grid(Recipe.TENSORWISE))
    b = Operand(w.dtype, 1, read_grid("w_scale", w.shape, w_scale))
    return Gemm(m, n, k, a, b, x.dtype, fast_accum=False)


def _tensor_or_rows(name: str, scale: torch.Tensor, per_row: Sequence[Shape]) -> Recipe:
    check_dtype(name, scale.dtype, (torch.float32,))
    if is_single(scale):
        return Recipe.TENSORWISE
    if require_shape(scale.shape, per_row):
        return Recipe.ROWWISE
    raise ScaledMMError(
        f"{name} must have one element (tensorwise) or shape {one_of(per_row)} (rowwise), "
        f"but got shape {tuple(scale.shape)}"
    )


def _sizes(x: torch.Tensor, w: torch.Tensor) -> tuple[int, int, int]:
    check_dtype("w", w.dtype, FP8_DTYPES)
    if x.dim() == 0 or w.dim() != 2 or not require_shape(x.shape[-1:], [w.shape[1:]]):
        raise ScaledMMError(
            f"x must be (..., K) and w must be (N, K), "
            f"but got shapes {tuple(x.shape)} and {tuple(w.shape)}"
        )
    m, (n, k) = math.prod(x.shape[:-1]), w.shape
    check_dimensions(m, n, k)
    return m, n, k
