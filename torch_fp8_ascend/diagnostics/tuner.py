"""Times every sound path and tile of a layer's GEMM, and saves the fastest."""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torch_fp8_ascend import backends
from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.diagnostics import timing
from torch_fp8_ascend.diagnostics.devices import CommandError
from torch_fp8_ascend.nn.scheme import Scheme
from torch_fp8_ascend.nn.surgery import fp8_layer
from torch_fp8_ascend.ops.linear import gemm_arguments
from torch_fp8_ascend.ops.quantize import quantize
from torch_fp8_ascend.runtime import gemm_execution, paths, selector, tuning
from torch_fp8_ascend.runtime.failures import summarise
from torch_fp8_ascend.runtime.gemm import EagerGemm
from torch_fp8_ascend.runtime.settings import settings
from torch_fp8_ascend.scaling.call import Call, bind_grouped_v1, bind_v1
from torch_fp8_ascend.scaling.describe import Gemm, describe
from torch_fp8_ascend.scaling.formats import as_bytes
from torch_fp8_ascend.scaling.gemv import bind_weight_only, describe_weight_only
from torch_fp8_ascend.scaling.inputs import Inputs

Shape = tuple[int, ...]  # M, N and K, after the number of groups if there are any

# Another path must beat the planner's own choice by more than a time varies between runs.
_NOISE = 1.02


class Tuned(NamedTuple):
    gemm: Gemm
    name: str
    microseconds: float
    gain: float  # over the untuned choice
    tried: int


def tune(device: torch.device, shape: Shape, scheme: Scheme, fast_only: bool) -> Iterator[Tuned]:
    """By default, for exact accumulation and for the kind that `nn.Linear` asks for."""
    if device.type == "npu" and os.environ.get("TASK_QUEUE_ENABLE") == "2":
        raise CommandError("torch_npu cannot capture the graphs to time: set TASK_QUEUE_ENABLE=1.")
    try:
        call, gemm = _layers_call(device, shape, scheme)
        inputs, request = gemm_execution.lay_out(call, gemm)
        call.a.new_empty(gemm.out_shape, dtype=gemm.out_dtype)  # it must fit too
        data = inputs.b.data
        copies = range(timing.copies_to_rotate(data.numel()))
        weights = [as_bytes(data).clone().view(data.dtype) for _ in copies]
    except (RuntimeError, TypeError) as error:  # a size that overflows is a TypeError
        raise CommandError(f"Cannot make the tensors of {shape}: {summarise(error)}") from error
    rotation = [replace(inputs, b=replace(inputs.b, data=weight)) for weight in weights]
    # Where both kinds of accumulation have the same paths, they are timed once.
    race = functools.cache(lambda offered: _time(device, request, offered, rotation))
    store = tuning.store(device)
    for fast in [True] if fast_only and call.scaling_a.tensors else {False, gemm.fast_accum}:
        request = replace(request, gemm=replace(gemm, fast_accum=fast))
        times = race(_offered(device, request))
        first = next(iter(times))
        best = min(times, key=lambda name: times[name] / (_NOISE if name == first else 1))
        if not store.add({tuning.shape_class(request.gemm): best}):
            raise CommandError(f"Cannot write {store.path}. Set XDG_CACHE_HOME to another folder.")
        yield Tuned(request.gemm, best, times[best], times[first] / times[best], len(times))


def _layers_call(device: torch.device, shape: Shape, scheme: Scheme) -> tuple[Call[Any], Gemm]:
    *groups, m, n, k = shape
    x, w = (torch.randn(rows, k, device=device, dtype=torch.bfloat16) for rows in (m, n))
    layer = fp8_layer(scheme, *quantize(w, scheme.recipe), None, None)
    if scheme.activations == "weight_only":
        arguments = x, layer.weight, layer.weight_scale, None
        return bind_weight_only(*arguments), describe_weight_only(*arguments)
    if scheme.activations == "static":
        layer.input_scale = torch.full((1, 1), 2.0**-6, device=device)
    weights = layer.weight, layer.weight_scale
    call = bind_v1(*gemm_arguments(x, *weights, None, layer.recipe, layer.input_scale))
    if groups:  # each has the same weight, and an equal share of the rows
        b, scale_b = (
            as_bytes(one).repeat(*groups, *[1] * one.dim()).view(one.dtype).transpose(1, 2)
            for one in (layer.weight, layer.weight_scale)
        )
        scale_b = layer.weight_scale if scheme.recipe == "tensorwise" else scale_b
        offs = (torch.arange(1, len(b) + 1, device=device) * m // len(b)).int()
        call = bind_grouped_v1(call.a, b, call.scaling_a.tensors[0], scale_b, offs)
        call.fast_accum = True  # callers differ, so both kinds are tuned
    return call, describe(call)


def _offered(device: torch.device, request: Request) -> tuple[paths.Path, ...]:
    """The untuned choice comes first."""
    target, chosen = backends.require_target(device), settings()._replace(backend="auto")
    first = next(paths.untuned_gemm_paths(target, request, chosen))
    return tuple(dict.fromkeys([first, *paths.every_gemm_path(target, request, chosen)]))


def _time(
    device: torch.device, request: Request, offered: tuple[paths.Path, ...], rotation: list[Inputs]
) -> dict[str, float]:
    target = backends.require_target(device)
    rivals: dict[str, Callable[[Inputs], object]] = {}
    multiplies: set[str] = set()
    for path in offered:
        # Upcasting or emulating is never faster than a sound way that does without.
        multiply = path.config.multiply if path.config else path.kind
        if multiply in ("upcast", "emulated") and multiplies - {multiply, "vendor", "dot_scaled"}:
            continue
        if not selector.failure(EagerGemm(target, device, request), path):
            run = functools.partial(gemm_execution.run, target, request.gemm, path=path)
            rivals[path.name] = run
            multiplies.add(multiply)
    if not rivals:
        raise CommandError(
            "No kernel passed its self-check. Run `python -m torch_fp8_ascend doctor`."
        )
    try:
        return timing.race(device, rivals, rotation)
    except torch.OutOfMemoryError as error:
        raise CommandError(f"This shape does not fit on {device}: {summarise(error)}") from error
