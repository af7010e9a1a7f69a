"""Pairs a model's tensors with a checkpoint's, and refuses a bad match before loading starts."""

import collections
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from torch_fp8_ascend.nn import surgery
from torch_fp8_ascend.nn.checkpoint import weights
from torch_fp8_ascend.nn.checkpoint.declared import COMFY_MARKER, WEIGHT_SCALES, Declarations
from torch_fp8_ascend.nn.checkpoint.files import (
    FLOAT_CODES,
    FP8_CODES,
    Checkpoint,
    CheckpointError,
    Entry,
    some_of,
)
from torch_fp8_ascend.nn.checkpoint.weights import Fp8Weight
from torch_fp8_ascend.nn.linear import Linear
from torch_fp8_ascend.nn.surgery import Names
from torch_fp8_ascend.scaling.errors import one_of


@dataclass
class Place:
    module: torch.nn.Module
    module_names: Names
    attribute: str

    @property
    def stems(self) -> list[str]:
        return [f"{name}." if name else "" for name in self.module_names]

    @property
    def keys(self) -> list[str]:
        return [stem + self.attribute for stem in self.stems]

    @property
    def is_linear_weight(self) -> bool:
        is_linear = isinstance(self.module, Linear) or surgery.is_plain_linear(self.module)
        return is_linear and self.attribute == "weight"


@dataclass
class Match:
    """One stored tensor and where it goes, which is several places if it is tied."""

    tensor: torch.Tensor
    entry: Entry
    # For each place, the FP8 weight with that place's own scales, if the tensor is one.
    places: list[tuple[Place, Fp8Weight | None]] = field(default_factory=list)


def match(model: torch.nn.Module, checkpoint: Checkpoint) -> list[Match]:
    tied = _places_by_tensor(model)
    keys = {key for places in tied for place in places for key in place.keys}
    entries = _without_prefix(checkpoint, keys)
    declarations = Declarations(checkpoint, entries)
    matches: dict[str, Match] = {}
    missing = []
    for places in tied:
        # Most files hold a tied tensor under only one of its names.
        stored = [key for place in places for key in place.keys if key in entries]
        if not stored:
            missing.append(places[0].keys[0])
            continue
        for place in places:
            tensor = getattr(place.module, place.attribute)
            key = next((key for key in place.keys if key in entries), stored[0])
            _check_fits(entries[key], tensor)
            weight = _fp8_weight(entries, key, place, declarations)
            if weight is None:
                key = _first_copy(entries, key, stored)
            matches.setdefault(key, Match(tensor, entries[key])).places.append((place, weight))
    if missing:
        raise CheckpointError(f"{checkpoint.path} lacks the model's {some_of(missing)}")
    _check_leftovers(checkpoint, [key for key in entries if key not in keys], matches.values())
    return list(matches.values())


def _places_by_tensor(model: torch.nn.Module) -> list[list[Place]]:
    places = collections.defaultdict(list)
    for module, names in surgery.modules_with_names(model):
        for attribute, tensor in (module._parameters | module._buffers).items():
            is_scale = isinstance(module, Linear) and attribute not in ("weight", "bias")
            is_saved = attribute not in module._non_persistent_buffers_set
            if tensor is not None and is_saved and not is_scale:
                places[id(tensor)].append(Place(module, names, attribute))
    return list(places.values())


def _without_prefix(checkpoint: Checkpoint, keys: set[str]) -> dict[str, Entry]:
    """A file may hold the model under a prefix, such as ComfyUI's "model.diffusion_model."."""
    if not keys.isdisjoint(checkpoint.entries):
        return checkpoint.entries
    votes = collections.Counter(
        name[: dot + 1]
        for name in checkpoint.entries
        for dot, letter in enumerate(name)
        if letter == "." and name[dot + 1 :] in keys
    )
    best = [prefix for prefix, count in votes.items() if count == max(votes.values())]
    if len(best) > 1:
        raise CheckpointError(f"{checkpoint.path} could hold the model under {some_of(best)}")
    prefix = best[0] if best else ""
    return {
        name.removeprefix(prefix): entry
        for name, entry in checkpoint.entries.items()
        if name.startswith(prefix)
    }


def _check_fits(entry: Entry, tensor: torch.Tensor) -> None:
    if tensor.is_floating_point() and entry.dtype not in FLOAT_CODES:
        raise CheckpointError(
            f"unknown quantisation scheme: {entry.name} must be {one_of(FLOAT_CODES)}, "
            f"but is {entry.dtype}"
        )
    if entry.shape != tensor.shape:
        raise CheckpointError(
            f"{entry.name} has shape {entry.shape}, but the model's is {tuple(tensor.shape)}"
        )


def _fp8_weight(
    entries: dict[str, Entry], key: str, place: Place, declarations: Declarations
) -> Fp8Weight | None:
    entry, stem = entries[key], key.removesuffix("weight")
    if not place.is_linear_weight and any(hasattr(place.module, name) for name in WEIGHT_SCALES):
        return None  # the module applies its scales itself
    if key.rpartition(".")[2] != "weight":
        if entry.dtype in FP8_CODES and any(
            key + end in entries for end in ("_scale", "_scale_inv")
        ):
            raise CheckpointError(
                f"unknown quantisation scheme: {entry.name} has scales, but is no layer's weight"
            )
        return None
    if entry.dtype not in FP8_CODES:
        weights.check_unscaled(entries, stem)
        return None
    # A layer whose weight is stored under a twin's name may still have an input scale of its own.
    layer = {
        stem + name: entries[source + name]
        for source in (stem, *place.stems)
        for name in ("weight", *weights.COMPANIONS)
        if source + name in entries
    }
    needs_scale = declarations.promises_scales and len(entry.shape) == 2
    return weights.describe_weight(layer, stem, declarations.of(entry, layer, stem), needs_scale)


def _first_copy(entries: dict[str, Entry], key: str, stored: list[str]) -> str:
    """Some files hold a tied tensor twice. Reading one copy keeps it tied."""
    first = next((other for other in stored if entries[other].dtype not in FP8_CODES), key)
    if first != key and not torch.equal(entries[key].read(), entries[first].read()):
        raise CheckpointError(f"the model ties {first} to {key}, but the checkpoint's differ")
    return first


def _check_leftovers(
    checkpoint: Checkpoint, leftovers: list[str], matches: Iterable[Match]
) -> None:
    fp8_places = (place for match in matches for place, weight in match.places if weight)
    stems = {stem for place in fp8_places for stem in place.stems}
    ignored = []
    for key in leftovers:
        name = key.rpartition(".")[2]
        in_fp8_layer = key.removesuffix(name) in stems
        if key == COMFY_MARKER or (in_fp8_layer and name in weights.COMPANIONS):
            continue
        if in_fp8_layer and name not in weights.CACHE_SCALES:  # it would change the results
            raise CheckpointError(
                f"unknown quantisation scheme, or another model: the layer has no place for {key}"
            )
        ignored.append(key)
    if ignored:
        warnings.warn(
            f"{checkpoint.path} holds tensors that the model lacks: {some_of(ignored)}",
            stacklevel=4,
        )
