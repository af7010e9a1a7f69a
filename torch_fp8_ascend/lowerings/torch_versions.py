"""What differs in Inductor between the versions of torch and torch_npu that we accept."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._inductor import lowering
from torch._ops import OpOverload

from _torch_fp8_ascend_startup import after_import

Lowering = Callable[..., Any]
_NPU_LOWERING = "torch_npu._inductor.lowering"
_NPU_SCHEDULING = "torch_npu._inductor.codegen.npu_combined_scheduling"


def register_lowerings(ours: Mapping[OpOverload, Lowering]) -> None:
    """Registers all or none. A lowering that gives None leaves its call to the stock one."""
    if hasattr(lowering, "user_lowerings"):  # the one table that torch_npu leaves alone
        lowering.user_lowerings.update(ours)
    else:  # torch 2.11, whose Dynamo does not know v2 either
        torch._dynamo.allow_in_graph([torch._scaled_mm_v2, torch._scaled_grouped_mm_v2])
        _wrap_stock_lowerings(ours)
        after_import("torch_npu._inductor", functools.partial(_wrap_stock_lowerings, ours))


def _wrap_stock_lowerings(ours: Mapping[OpOverload, Lowering]) -> None:
    wrapped: Any = {op: functools.partial(_first_of, ours[op], _stock(op)) for op in ours}
    lowering.lowerings.update(wrapped)


def _stock(op: OpOverload) -> Lowering:
    """torch 2.11 has no lowering at all for v2."""
    return lowering.lowerings.get(op) or lowering.fallback_handler(op, add_to_fallback_set=False)


def _first_of(ours: Lowering, stock: Lowering, *args: Any, **kwargs: Any) -> Any:
    out = ours(*args, **kwargs)
    return stock(*args, **kwargs) if out is None else out


def mend_torch_npu() -> None:
    """torch_npu 2.14.0 missed two changes in Inductor, and hardly any model compiles on it."""
    if torch.__version__.startswith("2.14."):
        after_import(_NPU_LOWERING, _accept_strict_sum)
        after_import(_NPU_SCHEDULING, _skip_cuda_epilogues)


def _accept_strict_sum() -> None:
    """Every sum passes this option, which is off by default. torch_npu's function lacks it."""
    module: Any = sys.modules[_NPU_LOWERING]
    stock = module.make_reduction

    def make_reduction(*args: Any, **options: Any) -> Any:
        if not options.get("strict_sum"):
            options.pop("strict_sum", None)
        return stock(*args, **options)

    module.make_reduction = make_reduction
    if lowering.make_reduction is stock:
        lowering.make_reduction = make_reduction


def _skip_cuda_epilogues() -> None:
    """The method that it inherits reads a member that only CUDA has, whenever a template fuses."""
    scheduling = sys.modules[_NPU_SCHEDULING].NPUCombinedScheduling
    if "can_fuse_reduction_epilogue" not in vars(scheduling):
        scheduling.can_fuse_reduction_epilogue = lambda *_: False
