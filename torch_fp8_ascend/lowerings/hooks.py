"""Connects the lowerings to Inductor. The hooks stay in place, idle on a disabled device."""

import functools
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphModulePass

from torch_fp8_ascend import patches

# Every lowering is imported now, so that a name which Inductor has lost shows before a compilation.
from torch_fp8_ascend.lowerings import epilogues, recovery
from torch_fp8_ascend.lowerings.fusion import gemms, passes
from torch_fp8_ascend.lowerings.routing import npu_backend
from torch_fp8_ascend.lowerings.scaled_mm import lower_scaled_mm
from torch_fp8_ascend.ops import overrides
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.runtime import tuning, verdicts
from torch_fp8_ascend.runtime.environment import source_digest
from torch_fp8_ascend.runtime.settings import settings


def install() -> None:
    patches.hook_into_inductor(
        lowerings={op: functools.partial(lower_scaled_mm, op) for op in BINDERS},
        fusion_pass=passes.FusionPass(),
        cache_key=_CacheKey(),
        can_fuse=epilogues.can_fuse,
        compile_graph=recovery.compile_graph,
        compile_kernel=recovery.compile_kernel,
    )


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
    known = verdicts.cache_key(device) if device_type == "npu" else None
    return known, sorted(tuning.store(device).entries.items())
