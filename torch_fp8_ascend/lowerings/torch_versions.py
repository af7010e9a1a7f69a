"""What differs in Inductor between the versions of torch that we accept."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._inductor import lowering
from torch._ops import OpOverload

from _torch_fp8_ascend_startup import after_import

Lowering = Callable[..., Any]


def register_lowerings(ours: Mapping[OpOverload, Lowering]) -> None:
    """Registers all or none. A lowering that gives None leaves its call to the stock one."""
    if hasattr(lowering, "user_lowerings"):  # the one table that torch_npu leaves alone
        lowering.user_lowerings.update(ours)
    else:  # torch 2.11, whose Dynamo does not know v2 either
        torch._dynamo.allow_in_graph([torch._scaled_mm_v2, torch._scaled_grouped_mm_v2])
        _wrap_stock_lowerings(ours)
        after_import("torch_npu._inductor", functools.partial(_wrap_stock_lowerings, ours))


def _wrap_stock_lowerings(ours: Mapping[OpOverload, Lowering]) -> None:
    wrapped = {op: functools.partial(_first_of, ours[op], _stock(op)) for op in ours}
    lowering.lowerings.update(wrapped)


def _stock(op: OpOverload) -> Lowering:
    """torch 2.11 has no lowering at all for v2."""
    return lowering.lowerings.get(op) or lowering.fallback_handler(op, add_to_fallback_set=False)


def _first_of(ours: Lowering, stock: Lowering, *args: Any, **kwargs: Any) -> Any:
    out = ours(*args, **kwargs)
    return stock(*args, **kwargs) if out is None else out
