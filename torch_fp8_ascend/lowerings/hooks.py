"""Connects the lowerings to Inductor. The hooks stay in place, idle on a disabled device."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.fx_passes import post_grad
from torch._ops import OpOverload

from _torch_fp8_ascend_startup import after_import
from torch_fp8_ascend.lowerings import epilogues
from torch_fp8_ascend.lowerings.fusion import gemms, passes
from torch_fp8_ascend.lowerings.routing import npu_backend
from torch_fp8_ascend.lowerings.scaled_mm import call_eager_op, lower_scaled_mm
from torch_fp8_ascend.ops import overrides
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.targets import trust, tuning
from torch_fp8_ascend.targets.environment import source_digest
from torch_fp8_ascend.targets.paths import settings


def install() -> None:
    # Inductor hashes every entry of this table, and runs only those named after a device. Unlike
    # a config option, the entry cannot be displaced by a user's pass or by torch_npu's.
    custom_backend_passes["torch_fp8_ascend"] = _CacheKey()
    epilogues.install()
    post_grad.pass_patterns.append(passes.FusionPass())
    if hasattr(lowering, "user_lowerings"):  # the one table that torch_npu leaves alone
        for op in BINDERS:
            lowering.user_lowerings[op] = functools.partial(lower_scaled_mm, op)
    else:  # torch 2.11, whose Dynamo does not know v2 either
        torch._dynamo.allow_in_graph([torch._scaled_mm_v2, torch._scaled_grouped_mm_v2])
        _wrap_stock_lowerings()
        after_import("torch_npu._inductor", _wrap_stock_lowerings)


class _CacheKey(CustomGraphModulePass):
    """Separates cached code by our devices, settings, source, verdicts and tuning."""

    def __call__(self, gm: torch.fx.GraphModule) -> None:
        raise AssertionError("no device has this name, so Inductor never runs this pass")

    def uuid(self) -> Any:
        devices = overrides.installed()
        if not devices:
            return None
        key = [devices, passes.is_on(), gemms.has_declared_ranges(), source_digest()]
        key += [settings(), *map(_what_is_known, devices)]
        if "npu" in devices:  # the second can change which GELU the device computes
            key += [npu_backend(), torch.get_device_module("npu").are_compatible_impl_enabled()]
        return key


def _what_is_known(device_type: str) -> object:
    backend = torch.get_device_module(device_type)
    if device_type != "cpu" and not backend.is_initialized():  # so the graph has no tensor there
        return None
    device = torch.device(
        "cpu" if device_type == "cpu" else f"{device_type}:{backend.current_device()}"
    )
    verdicts = trust.cache_key(device) if device_type == "npu" else None
    return verdicts, sorted(tuning.store(device).entries.items())


def _wrap_stock_lowerings() -> None:
    """For torch 2.11, which has no `user_lowerings`, and no lowering at all for v2."""
    for op in BINDERS:
        stock = lowering.lowerings.get(op) or functools.partial(call_eager_op, op)
        lowering.lowerings[op] = functools.partial(_ours_or_stock, op, stock)


def _ours_or_stock(op: OpOverload, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    out = lower_scaled_mm(op, *args, **kwargs)
    return stock(*args, **kwargs) if out is None else out
