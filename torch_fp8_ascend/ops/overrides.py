"""Registers our kernels for aten's scaled GEMM ops on a device type."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from torch_fp8_ascend import backends
from torch_fp8_ascend.ops import tracing
from torch_fp8_ascend.ops.schemas import BINDERS, OUT_OVERLOADS, with_out_dtype
from torch_fp8_ascend.runtime import record
from torch_fp8_ascend.runtime.gemm import scaled_mm
from torch_fp8_ascend.runtime.strides import copy_into
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import describe

DISPATCH_KEYS = {name: x.DISPATCH_KEY for name, x in backends.by_device_type().items()}

_libraries: dict[str, torch.library.Library] = {}


def is_installed(device_type: str) -> bool:
    return device_type in _libraries


def installed() -> list[str]:
    return sorted(_libraries)


def install(device_type: str) -> None:
    key = DISPATCH_KEYS[device_type]
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, bind in BINDERS.items():
            kernel = functools.partial(_kernel, op, str(op), bind, _stock_kernel(op, key))
            for overload in {op, OUT_OVERLOADS.get(op, op)}:
                library.impl(overload, kernel, key, with_keyset=True, allow_override=True)
        _libraries[device_type] = library
        tracing.serve(installed())


def uninstall(device_type: str) -> None:
    _libraries.pop(device_type)._destroy()
    tracing.serve(installed())


def _stock_kernel(op: OpOverload, key: str) -> Callable[..., torch.Tensor] | None:
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return None
    return torch.library.get_kernel(op, key).call_boxed


def _kernel(
    op: OpOverload,
    name: str,  # an op's own hash is computed in Python
    bind: Callable[..., Call[torch.Tensor]],
    stock: Callable[..., torch.Tensor] | None,
    keyset: torch.DispatchKeySet,
    *args: Any,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    target = backends.target_for(args[0].device)
    if target is not None:
        return scaled_mm(name, target, args, bind, out)

    gemm = describe(bind(*args), out)
    reason = "no tile table for this chip"
    if stock is None:
        raise NotImplementedError(f"{op} on {args[0].device}: {reason}, and no stock kernel")
    record.note(op, gemm.recipe, "stock", reason)
    # torch_npu allocates int8 when out_dtype is absent, and has no `.out` kernels.
    result = stock(keyset, *with_out_dtype(op, args, gemm.out_dtype))
    return result if out is None else copy_into(out, result)
