"""Keeps the scaled GEMM ops from Inductor's own lowerings, on a torch that ours do not fit.

The stock lowerings drop `scale_result` and misread v2. Inductor has none for an op of ours, so
the compiled graph calls the eager op.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.compiler.config
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

from torch_fp8_ascend.ops.library import define
from torch_fp8_ascend.ops.schemas import BINDERS


def hide_from_inductor() -> None:
    for op in BINDERS:
        _trace_as_twin(op)
    # A cache may hold the same graph from a run with the stock lowerings.
    torch.compiler.config.cache_key_tag += "torch_fp8_ascend"


def _trace_as_twin(op: OpOverload) -> None:
    name = f"eager{op.overloadpacket.__name__}"
    define(str(op._schema).replace(op.name(), name), op, op)
    twin = getattr(torch.ops.fp8_ascend, name).default

    def trace(mode: Any, _: OpOverload, types: Any, args: Sequence[Any], kwargs: Any) -> Any:
        return mode.__torch_dispatch__(twin, types, args, kwargs)

    torch.library.register_torch_dispatch(op, ProxyTorchDispatchMode, trace)
