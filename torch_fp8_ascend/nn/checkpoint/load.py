"""`load_checkpoint`: check everything, read everything, and only then change the model."""

import contextlib
import os
from pathlib import Path
from typing import Any, TypeVar

import torch

from torch_fp8_ascend.nn import surgery
from torch_fp8_ascend.nn.checkpoint.files import open_checkpoint
from torch_fp8_ascend.nn.checkpoint.matching import Match, Place, match
from torch_fp8_ascend.nn.checkpoint.unsaved import rebuild_buffers
from torch_fp8_ascend.nn.linear import Linear
from torch_fp8_ascend.reference.quantize import dequantize
from torch_fp8_ascend.scaling.recipes import Recipe

Model = TypeVar("Model", bound=torch.nn.Module)
# What one stored tensor gives its places: a new FP8 layer, or a plain tensor.
Staged = list[tuple[Place, Linear | torch.Tensor]]


def load_checkpoint(model: Model, path: str | os.PathLike[str]) -> Model:
    """Load a safetensors file, an index of shards, or a folder with either, and return the model.

    Each linear layer whose weight is stored in FP8 becomes an `fp8.nn.Linear` with those very
    bits. Other tensors take the model's dtypes. All keep their devices, except that what was on
    the meta device arrives on the CPU. A checkpoint that is refused leaves the model as it was.
    """
    from tqdm import tqdm

    with contextlib.ExitStack() as open_files, torch.device("cpu"):
        matches = match(model, open_checkpoint(Path(path).expanduser(), open_files))
        buffers = rebuild_buffers(model)
        staged = [_read(one) for one in tqdm(matches, desc="Loading", unit="tensor")]
    del matches  # or the old weights would all outlive their layers
    # Layers go last, since each takes over the bias that its predecessor has by then.
    staged.sort(key=lambda values: not any(place.is_linear_weight for place, _ in values))
    while staged:
        _install(model, staged.pop())
    for module, name, buffer in buffers:
        module._buffers[name] = buffer
    surgery.close_fast_paths(model)
    return model


def _read(match: Match) -> Staged:
    data = match.entry.read()
    staged: Staged = []
    scale = plain = None
    for place, weight in match.places:
        if weight is not None and scale is None:
            scale = weight.read_scale(data)
        if weight is not None and place.is_linear_weight:
            tensors: Any = data, scale, weight.read_input_scale(), None
            staged.append((place, surgery.fp8_layer(weight.scheme, *tensors)))
            continue
        if plain is None:
            plain = data
            if weight is not None and weight.scale is not None and scale is not None:
                matrix = data.reshape(data.shape[:1].numel(), -1)
                plain = dequantize(matrix, scale, Recipe(weight.scheme.recipe)).view(data.shape)
            # A converted layer no longer knows the dtype that its weight had.
            if not (isinstance(place.module, Linear) and place.is_linear_weight):
                plain = plain.to(match.tensor.dtype)
        staged.append((place, plain))
    return staged


def _install(model: torch.nn.Module, staged: Staged) -> None:
    shared = None
    for place, value in staged:
        module: Any = place.module
        old = getattr(module, place.attribute)
        device = torch.device("cpu") if old.is_meta else old.device
        if isinstance(value, Linear):
            value.to(device).bias = module.bias
            surgery.replace(model, place.module_names, value)
            continue
        is_fp8_weight = isinstance(module, Linear) and place.is_linear_weight
        if shared is None and (old.is_meta or is_fp8_weight):
            shared = value.to(device)
            if is_fp8_weight or isinstance(old, torch.nn.Parameter):
                shared = torch.nn.Parameter(shared, is_fp8_weight or old.requires_grad)
        elif shared is None:
            shared = old
            old.data.copy_(value)
        if is_fp8_weight:
            layer: Any = torch.nn.Linear(module.in_features, module.out_features, device="meta")
            layer.weight, layer.bias = shared, module.bias
            surgery.replace(model, place.module_names, layer)
        else:
            setattr(module, place.attribute, shared)
