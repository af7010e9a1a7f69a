"""Reads the arguments of FBGEMM's decode ops as a GEMM."""

import math

import torch

from torch_fp8_ascend.scaling.describe import Gemm, Operand, check_dimensions
from torch_fp8_ascend.scaling.errors import ScaledMMError, check_devices, check_dtype
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.recipes import tensor_or_rows
from torch_fp8_ascend.scaling.sizes import require_shape


def describe_gemv(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor | None, w_scale: torch.Tensor
) -> Gemm:
    """x is (..., K) and w is (N, K). With no scale, x is bf16."""
    check_devices(("x", x), ("w", w), ("x_scale", x_scale), ("w_scale", w_scale))
    check_dtype("x", x.dtype, (torch.bfloat16,) if x_scale is None else FP8_DTYPES)
    check_dtype("w", w.dtype, FP8_DTYPES)
    if x.dim() == 0 or w.dim() != 2 or not require_shape(x.shape[-1:], [w.shape[1:]]):
        raise ScaledMMError(
            f"x must be (..., K) and w must be (N, K), "
            f"but got shapes {tuple(x.shape)} and {tuple(w.shape)}"
        )
    m, (n, k) = math.prod(x.shape[:-1]), w.shape
    check_dimensions(m, n, k)
    recipe_b = tensor_or_rows("w_scale", w_scale, [(n,), (n, 1), (1, n)])
    recipe_a = recipe_b
    if x_scale is not None:
        recipe_a = tensor_or_rows(
            "x_scale", x_scale, [(m,), (*x.shape[:-1], 1), tuple(x.shape[:-1])]
        )
    a, b = Operand(x.dtype, 1, recipe_a), Operand(w.dtype, 1, recipe_b)
    return Gemm(m, n, k, a, b, torch.bfloat16, fast_accum=False)
