"""Spells out a GELU that follows a GEMM. torch_npu would call a vendor op, which ends a fusion."""

import functools
import math
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes

from torch_fp8_ascend.lowerings.fusion.chains import follows_gemm
from torch_fp8_ascend.lowerings.fusion.rewriting import CONVERT, insert_op

aten = torch.ops.aten


def _device_uses_erf(device: torch.device) -> bool:
    """Whether approximate="none" really means erf, asked of the device itself.

    It depends on the chip, on torch_npu's version, and on `use_compatible_impl` as it stood at the
    process's first GELU. At -3, erf gives -0.00405 and the tanh form gives -0.00364.
    """
    with _disable_current_modes(), no_python_dispatcher():
        x = torch.full((1,), -3.0, dtype=torch.float32, device=device)
        return torch.nn.functional.gelu(x).item() < -0.00385


def expanded(node: Any) -> Node | None:
    device, op = node.meta["val"].device, functools.partial(insert_op, node)
    if device.type != "npu" or not follows_gemm(node.args[0], through_slices=True):
        return None
    mul, add = aten.mul.Tensor, aten.add.Tensor
    x = op(CONVERT, node.args[0], torch.float32)
    if node.kwargs.get("approximate", "none") == "none" and _device_uses_erf(device):
        gate = op(mul, op(add, op(aten.erf.default, op(mul, x, math.sqrt(0.5))), 1.0), 0.5)
    else:  # (1 + tanh(z)) / 2 is sigmoid(2z)
        cubic = op(add, x, op(mul, op(mul, op(mul, x, x), x), 0.044715))
        gate = op(aten.sigmoid.default, op(mul, cubic, math.sqrt(8 / math.pi)))
    return op(CONVERT, op(mul, x, gate), node.meta["val"].dtype)
