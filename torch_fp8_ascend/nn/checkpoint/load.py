"""`load_checkpoint`: check everything, read everything, and only then change the model."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any, TypeVar

import torch

from torch_fp8_ascend.nn import surgery
from torch_fp8_ascend.nn.checkpoint import saving
from torch_fp8_ascend.nn.checkpoint.files import (
    Checkpoint,
    CheckpointError,
    Entry,
    open_checkpoint,
    some_of,
)
from torch_fp8_ascend.nn.checkpoint.layers import Layer
from torch_fp8_ascend.nn.checkpoint.matching import Place, Plan, check_shape, match
from torch_fp8_ascend.nn.checkpoint.unsaved import rebuild_buffers
from torch_fp8_ascend.nn.linear import Linear
from torch_fp8_ascend.nn.module import Fp8Module
from torch_fp8_ascend.nn.surgery import Names

Model = TypeVar("Model", bound=torch.nn.Module)
_HOST = torch.device("cpu")


def load_checkpoint(model: Model, path: str | os.PathLike[str]) -> Model:
    """Load a safetensors file, an index of shards, or a folder with either, and return the model.

    Each linear layer and each mixture's experts that are stored in FP8 become an FP8 module with
    those very bits. Other tensors take the model's dtypes. All keep their devices, except that what
    was on the meta device arrives on the CPU. A refused checkpoint leaves the model as it was.
    """
    from tqdm import tqdm

    with contextlib.ExitStack() as open_files, _HOST:
        plan = _checked_plan(model, open_checkpoint(Path(path).expanduser(), open_files))
        buffers = rebuild_buffers(model)
        weights: dict[str, torch.Tensor] = {}
        tensors = [(_read_tensor(entry, x[0]), x) for entry, x in plan.tensors.values()]
        layers = [_read_layer(x, weights) for x in tqdm(plan.layers, "Loading", unit="layer")]
    del plan, weights  # or the old weights would all outlive their layers
    # Layers go last, since each takes over the bias that its predecessor has by then.
    tensors.sort(key=lambda pair: not any(place.is_fp8_weight for place in pair[1]))
    while tensors:
        _install_tensor(model, *tensors.pop())
    while layers:
        _install_layer(model, *layers.pop())
    for module, name, buffer in buffers:
        module._buffers[name] = buffer
    surgery.close_fast_paths(model)
    saving.install()
    return model


def _checked_plan(model: torch.nn.Module, checkpoint: Checkpoint) -> Plan:
    plan = match(model, checkpoint)
    if plan.missing:
        raise CheckpointError(f"{checkpoint.path} lacks the model's {some_of(plan.missing)}")
    for entry, places in plan.tensors.values():
        check_shape(entry, places[0].tensor.shape)
    if plan.leftovers:
        warnings.warn(
            f"{checkpoint.path} holds tensors that the model lacks: {some_of([*plan.leftovers])}",
            stacklevel=3,
        )
    return plan


def _read_tensor(entry: Entry, place: Place) -> torch.Tensor:
    """A converted layer no longer knows the dtype that its weight had."""
    return entry.read() if place.is_fp8_weight else entry.read().to(place.tensor.dtype).contiguous()


def _read_layer(layer: Layer, weights: dict[str, torch.Tensor]) -> tuple[Fp8Module, Names]:
    module = layer.blank()
    module._buffers.update(layer.read(_HOST))
    if isinstance(module, Linear):
        module.weight = weights.setdefault(layer.key, module.weight)  # tied layers stay tied
    return module, layer.names


def _install_layer(model: torch.nn.Module, layer: Any, names: Names) -> None:
    old: Any = model.get_submodule(names[0])
    weight = old.weight if isinstance(layer, Linear) else next(iter(old.state_dict().values()))
    layer.to(_device_for(weight))
    if isinstance(layer, Linear):
        layer.bias = old.bias
    surgery.replace(model, names, layer)


def _install_tensor(model: torch.nn.Module, value: torch.Tensor, places: list[Place]) -> None:
    shared = None
    for place in places:
        module, old = place.module, place.tensor
        if shared is None and (old.is_meta or place.is_fp8_weight):
            shared = value.to(_device_for(old))
            if place.is_fp8_weight or isinstance(old, torch.nn.Parameter):
                shared = torch.nn.Parameter(shared, place.is_fp8_weight or old.requires_grad)
        elif shared is None:
            shared = old
            old.data.copy_(value)
        if place.is_fp8_weight:
            layer: Any = torch.nn.Linear(module.in_features, module.out_features, device="meta")
            layer.weight, layer.bias = shared, module.bias
            surgery.replace(model, place.module_names, layer)
        else:
            setattr(module, place.attribute, shared)


def _device_for(old: torch.Tensor) -> torch.device:
    return _HOST if old.is_meta else old.device
