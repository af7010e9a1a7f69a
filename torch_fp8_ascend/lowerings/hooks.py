"""Connects the lowerings to Inductor. The hooks stay in place, idle on a disabled device."""

import contextlib
import functools
from typing import Any

import torch
from torch._inductor.codegen.common import custom_backend_passes
from torch._inductor.custom_graph_pass import CustomGraphModulePass
from torch._inductor.fx_passes import post_grad
from torch._inductor.scheduler import Scheduler

# Every lowering is imported now, so that a name which Inductor has lost shows before a compilation.
from torch_fp8_ascend.lowerings import epilogues, row_template  # noqa: F401
from torch_fp8_ascend.lowerings.fusion import gemms, passes
from torch_fp8_ascend.lowerings.routing import npu_backend
from torch_fp8_ascend.lowerings.scaled_mm import lower_scaled_mm
from torch_fp8_ascend.lowerings.torch_versions import mend_torch_npu, register_lowerings
from torch_fp8_ascend.ops import overrides
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.targets import trust, tuning
from torch_fp8_ascend.targets.environment import source_digest
from torch_fp8_ascend.targets.settings import settings


def install() -> None:
    """Installs every hook, or raises and leaves none."""
    mend_torch_npu()
    with contextlib.ExitStack() as undo:
        # Inductor hashes every entry of this table, and runs only those named after a device.
        # Unlike a config option, the entry cannot be displaced by a user's pass or by torch_npu's.
        custom_backend_passes["torch_fp8_ascend"] = _CacheKey()
        undo.callback(custom_backend_passes.pop, "torch_fp8_ascend")
        post_grad.pass_patterns.append(fusion := passes.FusionPass())
        undo.callback(post_grad.pass_patterns.remove, fusion)
        undo.callback(setattr, Scheduler, "can_fuse", Scheduler.can_fuse)
        epilogues.install()
        register_lowerings({op: functools.partial(lower_scaled_mm, op) for op in BINDERS})
        undo.pop_all()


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
