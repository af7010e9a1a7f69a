"""Quantises the linear layers of a model."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend.nn import surgery
from torch_fp8_ascend.nn.module import E4M3
from torch_fp8_ascend.nn.scheme import Scheme
from torch_fp8_ascend.nn.surgery import Names
from torch_fp8_ascend.ops.quantize import quantize
from torch_fp8_ascend.reference import quantize as reference
from torch_fp8_ascend.scaling.errors import ScaledMMError, check_dtype
from torch_fp8_ascend.scaling.formats import WIDE_DTYPES
from torch_fp8_ascend.scaling.quantization import recipe_name
from torch_fp8_ascend.scaling.recipes import Recipe

Model = TypeVar("Model", bound=torch.nn.Module)
Filter = Callable[[torch.nn.Module, str], bool]


def convert(
    model: Model,
    recipe: str | ScalingType = "rowwise",
    filter_fn: Filter | None = None,
    *,
    activations: str = "dynamic",
    calibrate: Callable[[Model], object] | None = None,
) -> Model:
    """Replace each `torch.nn.Linear` with an `fp8.nn.Linear`, in place, and return the model.

    `filter_fn(module, name)` picks the layers. By default that is all but `lm_head` and those
    whose weight another kind of module shares. For `activations="static"`, `calibrate(model)`
    must run the model on typical inputs; each layer's scale then covers the largest one it saw.
    """
    scheme = Scheme(recipe_name(recipe), activations)
    if calibrate is not None and activations != "static":
        raise ScaledMMError(f"calibrate is for activations='static', but got {activations!r}")
    groups = _choose(model, filter_fn or _default_filter(model))
    if not groups:
        warnings.warn("fp8.nn.convert found no torch.nn.Linear to convert", stacklevel=2)
        return model
    layers = [names[0] for group in groups for names in group]
    input_scales = _input_scales(model, layers, calibrate) if activations == "static" else {}

    from tqdm import tqdm

    # Only names are held, so each weight is freed as soon as its layers are replaced.
    for group in tqdm(groups, desc="Quantising", unit="layer", delay=1):
        weight = model.get_submodule(group[0][0]).get_parameter("weight").detach()
        if weight.is_cpu or weight.is_meta:
            data, scale = reference.quantize(weight, Recipe(scheme.recipe), E4M3, native=True)
        else:
            data, scale = quantize(weight, scheme.recipe, E4M3)
        data = data.contiguous()
        for names in group:
            old: Any = model.get_submodule(names[0])
            tensors = data, scale, input_scales.get(names[0]), old.bias
            surgery.replace(model, names, surgery.fp8_layer(scheme, *tensors))
    surgery.close_fast_paths(model)
    return model


def _default_filter(model: torch.nn.Module) -> Filter:
    """Quantising a weight that must also stay as it is would cost memory and accuracy."""
    kept = {
        id(parameter)
        for name, module in model.named_modules(remove_duplicate=False)
        if "lm_head" in name.split(".") or not surgery.is_plain_linear(module)
        for parameter in module.parameters(recurse=False)
    }
    return lambda module, name: id(module.weight) not in kept


def _choose(model: torch.nn.Module, filter_fn: Filter) -> list[list[Names]]:
    """The layers to convert, with those that share a weight in one group."""
    groups: dict[int, list[Names]] = {}
    for module, names in surgery.modules_with_names(model):
        if surgery.is_plain_linear(module):
            chosen = [name for name in names if filter_fn(module, name)]
            if chosen:
                weight = module.get_parameter("weight")
                check_dtype(f"the weight of {chosen[0]!r}", weight.dtype, WIDE_DTYPES)
                groups.setdefault(id(weight), []).append(chosen)
    return list(groups.values())


def _input_scales(
    model: Model, layers: list[str], calibrate: Callable[[Model], object] | None
) -> dict[str, torch.Tensor]:
    devices = {name: model.get_submodule(name).get_parameter("weight").device for name in layers}
    if calibrate is not None:
        largest = _largest_inputs(model, layers, calibrate)
    elif all(device.type == "meta" for device in devices.values()):
        largest = dict.fromkeys(layers, torch.empty((), device="meta"))
    else:
        raise ScaledMMError(
            "activations='static' needs calibrate, a function that runs the model on typical inputs"
        )
    return {
        name: reference.scale_for(amax.reshape(1, 1), E4M3).to(devices[name])
        for name, amax in largest.items()
    }


def _largest_inputs(
    model: Model, layers: list[str], calibrate: Callable[[Model], object]
) -> dict[str, torch.Tensor]:
    seen: dict[str, torch.Tensor] = {}

    def observe(name: str, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        x = args[0] if args else kwargs["input"]
        if x.numel():
            amax = x.abs().amax().float()
            seen[name] = torch.maximum(seen.get(name, amax), amax)

    with contextlib.ExitStack() as hooks, torch.no_grad():
        for name in layers:
            layer, hook = model.get_submodule(name), functools.partial(observe, name)
            hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        calibrate(model)
    largest = {name: seen[name].cpu() if name in seen else torch.zeros(()) for name in layers}
    for name, amax in largest.items():
        if not 0 < amax < torch.inf:
            what = f"an input whose largest magnitude is {amax}" if name in seen else "no input"
            raise ScaledMMError(
                f"calibrate gave the layer {name!r} {what}: "
                f"run it on other data, or leave the layer out with filter_fn"
            )
    return largest
