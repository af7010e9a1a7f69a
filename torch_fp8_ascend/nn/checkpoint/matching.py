"""Pairs a model's tensors with a checkpoint's, and refuses a bad match before loading starts."""

import collections
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torch_fp8_ascend.nn import stacked_experts, surgery
from torch_fp8_ascend.nn.checkpoint.assembly import Assembly, common_scheme
from torch_fp8_ascend.nn.checkpoint.declared import WEIGHT_SCALES
from torch_fp8_ascend.nn.checkpoint.files import Checkpoint, CheckpointError, Entry, some_of
from torch_fp8_ascend.nn.checkpoint.layers import Layer
from torch_fp8_ascend.nn.checkpoint.sources import Sources
from torch_fp8_ascend.nn.experts import Experts
from torch_fp8_ascend.nn.linear import Linear
from torch_fp8_ascend.nn.module import Fp8Module
from torch_fp8_ascend.nn.stacked_experts import STACKS
from torch_fp8_ascend.nn.surgery import Names
from torch_fp8_ascend.nn.weight_readers import read_layers


@dataclass
class Place:
    module: Any
    module_names: Names
    attribute: str

    @property
    def tensor(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    @property
    def keys(self) -> list[str]:
        return _keys(self.module_names, self.attribute)

    @property
    def is_fp8_weight(self) -> bool:
        return isinstance(self.module, Linear) and self.attribute == "weight"


@dataclass
class Plan:
    layers: list[Layer] = field(default_factory=list)
    # Every other tensor, with its places. There are several if it is tied.
    tensors: dict[str, tuple[Entry, list[Place]]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    leftovers: dict[str, Entry] = field(default_factory=dict)


def match(
    model: torch.nn.Module,
    checkpoint: Checkpoint,
    key_mapping: Mapping[str, str] | None = None,
    ties: Mapping[str, str] | None = None,
) -> Plan:
    """`ties` has the keys that will be tied after loading, which only a wide weight can be."""
    tied = _places_by_tensor(model)
    mixtures = [
        (module, names)
        for module, names in surgery.modules_with_names(model)
        if isinstance(module, Experts) or stacked_experts.is_stacked(module)
    ]
    keys = {key for places in tied for place in places for key in place.keys}
    stacks = [*STACKS, *STACKS.values()]
    keys.update(key for _, names in mixtures for name in stacks for key in _keys(names, name))
    sources = Sources(model, keys, checkpoint, key_mapping)
    pairs = (ties or {}).items()
    stay_wide = {key for pair in pairs if not all(x in sources for x in pair) for key in pair}
    matcher = _Matcher(sources, read_layers(model), stay_wide)
    replaced = {module for module, names in mixtures if matcher.add_experts(module, names)}
    for places in tied:
        if places[0].module not in replaced:
            matcher.add(places)
    if not matcher.plan.missing or ties is not None:
        matcher.plan.leftovers = sources.leftovers()
    for reason, names in matcher.expanded.items():
        warnings.warn(
            f"FP8 weights are expanded to the model's dtype where {reason}: {some_of(names)}",
            stacklevel=3,
        )
    return matcher.plan


class _Matcher:
    def __init__(self, sources: Sources, read: set[torch.nn.Module], stay_wide: set[str]) -> None:
        self.sources, self.read, self.stay_wide = sources, read, stay_wide
        self.plan = Plan()
        self.expanded: dict[str, list[str]] = collections.defaultdict(list)

    def add_experts(self, module: Any, names: Names) -> bool:
        """False if the module stays, and its tensors load like any others."""
        is_ours = isinstance(module, Experts)
        options = ([*_keys(names, own), *_keys(names, theirs)] for own, theirs in STACKS.items())
        keys = [key for each in options for key in [x for x in each if x in self.sources][:1]]
        if not is_ours and not any(map(self.sources.has_fp8, keys)):
            return False
        obstacle = None if is_ours else stacked_experts.obstacle(module)
        if len(keys) < len(STACKS) and not obstacle:
            raise CheckpointError(f"the checkpoint lacks some of the experts of {names[0]}")
        if not obstacle:
            parts = self._stacks(module, keys)
            if parts and (scheme := common_scheme(*parts.values())):
                self.plan.layers.append(Layer(module, names, scheme, parts, keys[0]))
                return True
            obstacle = "the experts are not all quantised in the same way"
        if is_ours:
            raise CheckpointError(f"{names[0]} holds FP8 experts, but in the file {obstacle}")
        self.expanded[obstacle].append(names[0])
        return False

    def add(self, places: list[Place]) -> None:
        # Most files hold a tied tensor under only one of its names.
        stored = [key for place in places for key in place.keys if key in self.sources]
        if not stored:
            self.plan.missing.append(places[0].keys[0])
            return
        for place in places:
            key = next((key for key in place.keys if key in self.sources), stored[0])
            self._check_orientation(place, key)
            if self._add_linear(place, key):
                continue
            key = self._first_copy(key, stored)
            if key not in self.plan.tensors:
                self.plan.tensors[key] = self._wide(place, key), []
            self.plan.tensors[key][1].append(place)

    def _check_orientation(self, place: Place, key: str) -> None:
        """A square weight would pass the check of its shape the wrong way round."""
        was_conv1d = place.is_fp8_weight and surgery.is_transposed(place.module)
        if was_conv1d and not self.sources.has_record(key):
            raise CheckpointError(
                f"{key} is stored as a Conv1D holds it, but the model's layer is converted "
                f"already: load the checkpoint into the unconverted model"
            )

    def _stacks(self, module: Any, keys: list[str]) -> dict[str, Assembly] | None:
        is_ours = isinstance(module, Experts)
        held = (module.w13, module.w2) if is_ours else stacked_experts.weights(module)
        parts = {}
        for name, key, tensor in zip(STACKS, keys, held, strict=True):
            transposed = not key.endswith(name) and surgery.is_transposed(module)
            check_shape(self.sources.header(key), (tensor.mT if transposed else tensor).shape)
            if (assembly := self.sources.assembly(key, transposed)) is None:
                return None
            parts[name] = assembly
        return parts

    def _add_linear(self, place: Place, key: str) -> bool:
        module = place.module
        if place.attribute != "weight" or not self.sources.has_fp8(key) or _scales_itself(place):
            return False
        weight = module.weight if place.is_fp8_weight else surgery.linear_weight(module)
        # Only this package stores the weight of transformers' Conv1D as (N, K).
        has_rows = isinstance(module, Linear | torch.nn.Linear) or self.sources.has_record(key)
        if weight is None or not has_rows:
            reason = f"the layer is a {type(module).__name__}"
        elif module in self.read and not place.is_fp8_weight:
            reason = "the model's own code reads the weight"
        elif key in self.stay_wide:
            reason = "the weight is tied"
        else:
            check_shape(self.sources.header(key), weight.shape)
            assembly = self.sources.assembly(key, False, place.keys)
            if assembly and (scheme := common_scheme(assembly)):
                parts = {"weight": assembly}
                self.plan.layers.append(Layer(module, place.module_names, scheme, parts, key))
                return True
            reason = "a layer joins stored weights that share no scheme"
        if weight is not None or isinstance(module, torch.nn.Linear):
            self.expanded[reason].append(place.keys[0])
        return False

    def _wide(self, place: Place, key: str) -> Entry:
        if _scales_itself(place) or not place.tensor.is_floating_point():
            return self.sources.header(key)
        dtype = torch.bfloat16 if place.is_fp8_weight else place.tensor.dtype
        is_transposed = surgery.is_transposed(place.module)
        entry = self.sources.wide(key, dtype, is_transposed)
        is_conv1d = is_transposed and place.attribute == "weight"
        return entry.transposed() if is_conv1d and self.sources.has_record(key) else entry

    def _first_copy(self, key: str, stored: list[str]) -> str:
        """Some files hold a tied tensor twice. Reading one copy keeps it tied."""
        if self.sources.has_fp8(key):
            return key
        first = next(other for other in stored if not self.sources.has_fp8(other))
        if first != key and not torch.equal(*(self.sources.header(x).read() for x in (key, first))):
            raise CheckpointError(f"the model ties {first} to {key}, but the checkpoint's differ")
        return first


def check_shape(entry: Entry, shape: torch.Size) -> None:
    if entry.shape != shape:
        raise CheckpointError(
            f"{entry.name} has shape {entry.shape}, but the model's is {tuple(shape)}"
        )


def _keys(module_names: Names, attribute: str) -> list[str]:
    return [f"{name}.{attribute}" if name else attribute for name in module_names]


def _scales_itself(place: Place) -> bool:
    """Such a module gets its tensors as they are stored."""
    names = *WEIGHT_SCALES, f"{place.attribute}_scale", f"{place.attribute}_scale_inv"
    tensors = place.module._parameters | place.module._buffers
    return not isinstance(place.module, Fp8Module) and any(name in tensors for name in names)


def _places_by_tensor(model: torch.nn.Module) -> list[list[Place]]:
    places = collections.defaultdict(list)
    for module, names in surgery.modules_with_names(model):
        for attribute, tensor in (module._parameters | module._buffers).items():
            is_rebuilt = isinstance(module, Fp8Module) and attribute not in ("weight", "bias")
            is_saved = attribute not in module._non_persistent_buffers_set
            if tensor is not None and is_saved and not is_rebuilt:
                places[id(tensor)].append(Place(module, names, attribute))
    return list(places.values())
