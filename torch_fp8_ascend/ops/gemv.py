"""FBGEMM's two decode ops and a weight-only linear layer, on the GEMM kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_fp8_ascend import backends
from torch_fp8_ascend.ops.library import define
from torch_fp8_ascend.runtime.gemm import scaled_mm
from torch_fp8_ascend.runtime.strides import as_rows
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.gemv import (
    bind_gemv,
    bind_weight_only,
    describe_gemv,
    describe_weight_only,
)


def fp8fp8bf16_fast_gemv(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor, w_scale: torch.Tensor
) -> torch.Tensor:
    """(x * x_scale) @ (w * w_scale).T in bf16, for FP8 x of (..., K) and FP8 w of (N, K).

    Each scale is fp32, with one element or one for each row.
    """
    return torch.ops.fp8_ascend.fp8fp8bf16_fast_gemv.default(x, w, x_scale, w_scale)


def bf16fp8bf16_fast_gemv(x: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor) -> torch.Tensor:
    """x @ (w * w_scale).T in bf16, for bf16 x of (..., K) and FP8 w of (N, K)."""
    return torch.ops.fp8_ascend.bf16fp8bf16_fast_gemv.default(x, w, w_scale)


def _run(
    name: str, bind: Callable[..., Call[torch.Tensor]], read: Callable[..., Gemm], *args: Any
) -> torch.Tensor:
    x, target = args[0], backends.require_target(args[0].device)
    out = scaled_mm(name, target, args, lambda x, *rest: bind(as_rows(x), *rest), read=read)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


def _gemv(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor | None, w_scale: torch.Tensor
) -> torch.Tensor:
    name = f"fp8_ascend.{'bf16' if x_scale is None else 'fp8'}fp8bf16_fast_gemv"
    return _run(name, bind_gemv, describe_gemv, x, w, x_scale, w_scale)


def _fake(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor | None, w_scale: torch.Tensor
) -> torch.Tensor:
    gemm = describe_gemv(x, w, x_scale, w_scale)
    return x.new_empty((*x.shape[:-1], gemm.n), dtype=gemm.out_dtype)


def _fake_weight_only(
    x: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], describe_weight_only(x, w, w_scale, bias).n))


define(
    "weight_only_linear(Tensor x, Tensor w, Tensor w_scale, Tensor? bias) -> Tensor",
    functools.partial(
        _run, "fp8_ascend.weight_only_linear", bind_weight_only, describe_weight_only
    ),
    _fake_weight_only,
)
define(
    "fp8fp8bf16_fast_gemv(Tensor x, Tensor w, Tensor x_scale, Tensor w_scale) -> Tensor",
    _gemv,
    _fake,
)
define(
    "bf16fp8bf16_fast_gemv(Tensor x, Tensor w, Tensor w_scale) -> Tensor",
    lambda x, w, w_scale: _gemv(x, w, None, w_scale),
    lambda x, w, w_scale: _fake(x, w, None, w_scale),
)
