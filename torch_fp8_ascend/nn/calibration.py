"""Static input scales, from the largest input that each GEMM sees on typical data."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_fp8_ascend.nn import stacked_experts
from torch_fp8_ascend.nn.quantizing import E4M3
from torch_fp8_ascend.reference.quantize import scale_for
from torch_fp8_ascend.scaling.errors import ScaledMMError


def input_scales(
    model: torch.nn.Module, names: list[str], calibrate: Callable[[Any], object] | None
) -> dict[str, list[torch.Tensor]]:
    """For each named module, a scale for each of its GEMMs: experts have two."""
    devices = {name: next(model.get_submodule(name).parameters()).device for name in names}
    if calibrate is not None:
        largest = _largest_inputs(model, names, calibrate)
    elif all(device.type == "meta" for device in devices.values()):
        largest = dict.fromkeys(names, torch.empty(2, device="meta"))
    else:
        raise ScaledMMError(
            "activations='static' needs calibrate, a function that runs the model on typical inputs"
        )
    return {
        name: [scale_for(amax.reshape(1, 1), E4M3).to(devices[name]) for amax in maxima]
        for name, maxima in largest.items()
    }


def _largest_inputs(
    model: torch.nn.Module, names: list[str], calibrate: Callable[[Any], object]
) -> dict[str, torch.Tensor]:
    seen: dict[str, torch.Tensor] = {}

    def observe(name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        if stacked_experts.is_stacked(module):
            inputs = stacked_experts.gemm_inputs(module, *args, **kwargs)
        else:
            inputs = [(*args, *kwargs.values())[0]]
        if all(x.numel() for x in inputs):
            maxima = torch.stack([x.abs().amax().float() for x in inputs])
            seen[name] = torch.maximum(seen.get(name, maxima), maxima)

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for name in names:
            layer, hook = model.get_submodule(name), functools.partial(observe, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        calibrate(model)
    largest = {name: seen[name].cpu() if name in seen else torch.zeros(1) for name in names}
    for name, maxima in largest.items():
        for amax in maxima:
            if not 0 < amax < torch.inf:
                what = f"an input whose largest magnitude is {amax}" if name in seen else "no input"
                raise ScaledMMError(
                    f"calibrate gave the layer {name!r} {what}: "
                    f"run it on other data, or leave the layer out with filter_fn"
                )
    return largest
