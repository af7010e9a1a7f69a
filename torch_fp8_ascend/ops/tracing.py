"""Makes the overridden ops mean the same when traced as when run.

PyTorch's Meta kernels check too little on `npu` and too much elsewhere, ignore
`contraction_dim`, and do not cover the `.out` overloads or grouped v2.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode

from torch_fp8_ascend import patches
from torch_fp8_ascend.ops.schemas import BINDERS, OUT_OVERLOADS, with_out_dtype
from torch_fp8_ascend.scaling.describe import describe, resolve_out_dtype
from torch_fp8_ascend.scaling.sizes import same_shape

_FUNCTIONAL = {overload: op for op in BINDERS for overload in (op, OUT_OVERLOADS.get(op, op))}
_served: list[str] = []


def serve(device_types: Sequence[str]) -> None:
    """Trace by our rules on exactly these device types."""
    _register()
    _served[:] = device_types
    FakeTensorMode.cache_clear()  # it remembers the results of the other rules


@functools.cache
def _register() -> torch.library.Library:
    patches.add_fake_rule(_FUNCTIONAL, _fake)
    library = torch.library.Library("aten", "IMPL")
    for op, overload in OUT_OVERLOADS.items():
        stock = torch.library.get_kernel(overload, "Functionalize")
        kernel = functools.partial(_functionalize_out, op, stock)
        library.impl(overload, kernel, "Functionalize", with_keyset=True, allow_override=True)
    return library


def _fake(
    mode: FakeTensorMode, op: OpOverload, *args: Any, out: torch.Tensor | None = None, **kwargs: Any
) -> Any:
    call = BINDERS[_FUNCTIONAL[op]](*args, **kwargs)
    if call.a.device.type not in _served:
        return NotImplemented
    with mode:
        gemm = describe(call, out)
        if out is None:
            return call.a.new_empty(gemm.out_shape, dtype=gemm.out_dtype)
        return out if same_shape(out.shape, gemm.out_shape) else out.resize_(gemm.out_shape)


def _functionalize_out(
    op: OpOverload, stock: Any, keyset: torch.DispatchKeySet, *args: Any, out: torch.Tensor
) -> torch.Tensor:
    """Tracing swaps `.out` for the plain op, which would round to FP8 and lose `out`'s dtype."""
    call = BINDERS[op](*args)
    if call.a.device.type in _served:
        args = tuple(with_out_dtype(op, args, resolve_out_dtype(call, out)))
    return stock.call_boxed(keyset, *args, out=out)
