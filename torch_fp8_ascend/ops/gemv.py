"""FBGEMM's two decode ops and a weight-only linear layer, on the GEMM kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_fp8_ascend import targets
from torch_fp8_ascend.ops.layouts import as_rows
from torch_fp8_ascend.ops.library import define
from torch_fp8_ascend.ops.scaled_mm import scaled_mm
from torch_fp8_ascend.scaling.call import Call, Scaling
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.scaling.gemv import describe_gemv, describe_weight_only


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
    x = args[0]
    out = scaled_mm(name, targets.require_target(x.device), args, bind, read=read)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])


def _bind_gemv(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor | None, w_scale: torch.Tensor
) -> Call[torch.Tensor]:
    scalings = Scaling([] if x_scale is None else [x_scale]), Scaling([w_scale])
    return Call(as_rows(x), w, *scalings, None, None, torch.bfloat16, (1, 1), False)


def _gemv(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor | None, w_scale: torch.Tensor
) -> torch.Tensor:
    name = f"fp8_ascend.{'bf16' if x_scale is None else 'fp8'}fp8bf16_fast_gemv"
    return _run(name, _bind_gemv, describe_gemv, x, w, x_scale, w_scale)


def _fake(
    x: torch.Tensor, w: torch.Tensor, x_scale: torch.Tensor | None, w_scale: torch.Tensor
) -> torch.Tensor:
    gemm = describe_gemv(x, w, x_scale, w_scale)
    return x.new_empty((*x.shape[:-1], gemm.n), dtype=gemm.out_dtype)


def _bind_weight_only(
    x: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor, bias: torch.Tensor | None
) -> Call[torch.Tensor]:
    return Call(as_rows(x), w, Scaling([]), Scaling([w_scale]), bias, None, x.dtype, (1, 1), False)


def _fake_weight_only(
    x: torch.Tensor, w: torch.Tensor, w_scale: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], describe_weight_only(x, w, w_scale, bias).n))


define(
    "weight_only_linear(Tensor x, Tensor w, Tensor w_scale, Tensor? bias) -> Tensor",
    functools.partial(
        _run, "fp8_ascend.weight_only_linear", _bind_weight_only, describe_weight_only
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
