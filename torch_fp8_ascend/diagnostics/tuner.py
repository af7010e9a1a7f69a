"""Times every sound path and tile of a GEMM, and saves the fastest."""

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from torch_fp8_ascend import backends
from torch_fp8_ascend.diagnostics import timing
from torch_fp8_ascend.diagnostics.devices import CommandError
from torch_fp8_ascend.ops.quantize import quantize
from torch_fp8_ascend.runtime import gemm_execution, paths, selector, tuning
from torch_fp8_ascend.runtime.gemm import EagerGemm
from torch_fp8_ascend.runtime.settings import settings
from torch_fp8_ascend.scaling.call import bind_v1
from torch_fp8_ascend.scaling.describe import Gemm, describe
from torch_fp8_ascend.scaling.formats import as_bytes
from torch_fp8_ascend.scaling.inputs import Inputs

Shape = tuple[int, int, int]

# Another path must beat the planner's own choice by more than a time varies between runs.
_NOISE = 1.02


class Tuned(NamedTuple):
    name: str
    microseconds: float
    gain: float  # over the untuned choice
    tried: int


def tune(device: torch.device, shape: Shape, recipe: str, fast_accum: bool) -> Tuned:
    if device.type == "npu" and os.environ.get("TASK_QUEUE_ENABLE") == "2":
        raise CommandError("torch_npu cannot capture the graphs to time: set TASK_QUEUE_ENABLE=1.")
    gemm, times = _time_paths(device, shape, recipe, fast_accum)
    first, store = next(iter(times)), tuning.store(device)
    best = min(times, key=lambda name: times[name] / (_NOISE if name == first else 1))
    if not store.add({tuning.shape_class(gemm): best}):
        raise CommandError(f"Cannot write {store.path}. Set XDG_CACHE_HOME to a writable folder.")
    return Tuned(best, times[best], times[first] / times[best], len(times))


def _time_paths(
    device: torch.device, shape: Shape, recipe: str, fast_accum: bool
) -> tuple[Gemm, dict[str, float]]:
    """The untuned choice comes first."""
    (m, n, k), target = shape, backends.require_target(device)
    a, scale_a = quantize(torch.randn(m, k, device=device), recipe.replace("128x", "1x"))
    w, scale_w = quantize(torch.randn(n, k, device=device), recipe)
    call = bind_v1(
        a, w.t(), scale_a, scale_w.transpose(0, 1), None, None, torch.bfloat16, fast_accum
    )
    gemm = describe(call)
    inputs, request = gemm_execution.lay_out(call, gemm)
    weights = [as_bytes(w).clone().view(w.dtype) for _ in range(timing.copies_to_rotate(n * k))]
    rotation = [replace(inputs, b=replace(inputs.b, data=weight)) for weight in weights]

    chosen = settings()._replace(backend="auto")
    offered = [next(paths.untuned_gemm_paths(target, request, chosen))]
    offered += paths.every_gemm_path(target, request, chosen)
    rivals: dict[str, Callable[[Inputs], object]] = {}
    multiplies: set[str] = set()
    for path in dict.fromkeys(offered):
        # Upcasting or emulating is never faster than a sound way that does without.
        multiply = path.config.multiply if path.config else path.kind
        if multiply in ("upcast", "emulated") and multiplies - {multiply, "vendor", "dot_scaled"}:
            continue
        if not selector.failure(EagerGemm(target, device, request), path):
            rivals[path.name] = functools.partial(gemm_execution.run, target, gemm, path=path)
            multiplies.add(multiply)
    if not rivals:
        raise CommandError(
            "No kernel passed its self-check. Run `python -m torch_fp8_ascend doctor`."
        )
    return gemm, timing.race(device, rivals, rotation)
