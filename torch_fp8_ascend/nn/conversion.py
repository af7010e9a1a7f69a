"""Quantises the linear layers and the experts of a model."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend.nn import calibration, migration, surgery
from torch_fp8_ascend.nn.checkpoint import saving
from torch_fp8_ascend.nn.choosing import READ, Filter, choose
from torch_fp8_ascend.nn.quantizing import quantize_weight
from torch_fp8_ascend.nn.scheme import Scheme
from torch_fp8_ascend.nn.stacked_experts import StackedExperts
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.quantization import recipe_name

Model = TypeVar("Model", bound=torch.nn.Module)


def convert(
    model: Model,
    recipe: str | ScalingType = "rowwise",
    filter_fn: Filter | None = None,
    *,
    activations: str = "dynamic",
    calibrate: Callable[[Model], object] | None = None,
) -> Model:
    """Replace linear layers and stacked experts with FP8 ones, in place, and return the model.

    `filter_fn(module, name)` picks them. By default that is all but `lm_head` and those whose
    weight another kind of module shares. One warning lists what cannot be converted, and why.
    For `activations="static"`, `calibrate(model)` must run the model on typical inputs; each
    layer's scale then covers the largest one it saw.
    """
    scheme = Scheme(recipe_name(recipe), activations)
    if calibrate is not None and activations != "static":
        raise ScaledMMError(f"calibrate is for activations='static', but got {activations!r}")
    choice = choose(model, filter_fn)
    modules = [names[0] for group in (*choice.layers, choice.experts) for names in group]
    input_scales: dict[str, Any] = dict.fromkeys(modules, (None, None))
    if modules and activations == "static":
        input_scales = calibration.input_scales(model, modules, calibrate)
    if report := choice.report():
        warnings.warn(report, stacklevel=2)

    from tqdm import tqdm

    for group in tqdm(choice.layers, desc="Quantising", unit="layer", delay=1):
        weight: Any = surgery.linear_weight(model.get_submodule(group[0][0]))
        data, scale = quantize_weight(weight, scheme.recipe)
        for names in group:
            old: Any = model.get_submodule(names[0])
            tensors = data, scale, input_scales[names[0]][0], old.bias
            layer = surgery.fp8_layer(scheme, *tensors)
            if type(old) is not torch.nn.Linear:  # earlier files hold a Conv1D or FalconLinear wide
                layer._wide_keys = {"weight": "weight"}
            surgery.replace(model, names, layer)
    for names in tqdm(choice.experts, desc="Quantising experts", unit="layer", delay=1):
        old = model.get_submodule(names[0])
        surgery.replace(model, names, StackedExperts.of(old, scheme, *input_scales[names[0]]))
    for name in choice.left.get(READ, ()):
        migration.accept_fp8_state(model.get_submodule(name))
    surgery.close_fast_paths(model)
    saving.install()
    return model
