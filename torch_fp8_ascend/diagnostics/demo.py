"""The two calls of `demo`: the one that fails on stock torch_npu, and a compiled layer."""

import random
from dataclasses import dataclass, replace

import numpy as np
import torch

from torch_fp8_ascend import patches, switch
from torch_fp8_ascend.diagnostics.launches import compile_and_list_launches
from torch_fp8_ascend.runtime.failures import summarise
from torch_fp8_ascend.runtime.record import record
from torch_fp8_ascend.testing.buffers import BARE
from torch_fp8_ascend.testing.case import Case
from torch_fp8_ascend.testing.formats import BF16, E4M3, WrongResult, values
from torch_fp8_ascend.testing.gemms import Gemms

_CALL = Gemms(8, 512, 1024, styles=(BARE, BARE), style_rest=BARE)


@dataclass
class Shown:
    dtypes: list[torch.dtype]  # of A, B and the result
    kernels: dict[str, list[str]]
    error: float  # as a share of the largest float64 value
    is_right: bool  # every element is within its bound


def plain_call(device: torch.device) -> Shown:
    plain = replace(_CALL, recipes=("tensorwise", "tensorwise"), out=E4M3)
    case = plain.draw(random.Random(0), "normal").on(device)
    with record() as calls:
        out = torch._scaled_mm(*case.args[:4])
    return _shown(case, out, {"kernels": [f"{x.path} GEMM, tile {x.tile}" for x in calls]})


def compiled_linear(device: torch.device) -> Shown:
    case = replace(_CALL, form="layer", bias=BF16).draw(random.Random(0), "normal").on(device)
    with patches.inductor_on(device):
        switch.disable(device)
        try:
            before = {"kernels before": compile_and_list_launches(_linear, *case.args[:4])[1]}
        except Exception as error:  # Triton's errors, as on a 910B, have no narrower base
            before = {"errors before": [summarise(error)]}
        switch.enable(device)
        out, after = compile_and_list_launches(_linear, *case.args[:4])
    return _shown(case, out, before | {"kernels after": after})


def _linear(
    x: torch.Tensor, b: torch.Tensor, scale_b: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    """As a user would write it. Every device divides two tensors to the same bits."""
    amax = x.abs().amax(dim=-1, keepdim=True).float()
    scale = amax / torch.where(amax > 0, 448.0, amax + 1)
    data = (x.float() / scale).clamp(-448, 448).to(b.dtype)
    # Stock torch_npu's call takes no bias that CANN does.
    product = torch._scaled_mm(data, b, scale, scale_b, out_dtype=torch.float32)
    return (product + bias).relu().to(x.dtype)


def _shown(case: Case, out: torch.Tensor, kernels: dict[str, list[str]]) -> Shown:
    exact = case.right[0].value
    error = float(np.abs(values(out) - exact).max() / np.abs(exact).max())
    shown = Shown([x.dtype for x in (*case.args[:2], out)], kernels, error, is_right=True)
    try:
        case.check([out])
    except WrongResult:
        shown.is_right = False
    return shown
