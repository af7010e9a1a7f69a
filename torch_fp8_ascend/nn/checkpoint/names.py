"""Gives a checkpoint's tensors the names that the model has for them."""

import collections
import copy
import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from torch_fp8_ascend.nn.checkpoint import weights
from torch_fp8_ascend.nn.checkpoint.files import (
    FP8_CODES,
    Checkpoint,
    CheckpointError,
    Entry,
    Lazy,
    some_of,
)
from torch_fp8_ascend.nn.checkpoint.weights import Companions
from torch_fp8_ascend.nn.scheme import FORMAT_KEY

Tensors = dict[str, torch.Tensor]


@dataclass(eq=False)
class Conversion:
    """Stored tensors that transformers stacks, joins, splits or permutes into a model's."""

    model: Any
    converter: Any
    first_key: str
    members: dict[str, tuple[Entry, Companions]] = field(default_factory=dict)
    patterns: dict[str, str] = field(default_factory=dict)  # the one that each member matched
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of the results

    def run(self, tensors: Tensors) -> Tensors:
        converter = copy.deepcopy(self.converter)
        for name, tensor in tensors.items():
            converter.add_tensor(self.first_key, name, self.patterns[name], tensor)
        try:
            results = converter.convert(self.first_key, model=self.model, config=self.model.config)
        except (AttributeError, RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"cannot make the model's {self.first_key} of {some_of([*tensors])}: {error}"
            ) from error
        return {key: x[0] if isinstance(x, list) else x for key, x in results.items()}

    def result(self, key: str) -> Entry:
        """With no regard for scales."""
        entries = {name: entry for name, (entry, _) in self.members.items()}
        source = Lazy(lambda: self.run({name: x.read() for name, x in entries.items()})[key])
        first = next(iter(entries.values()))
        return replace(first, name=key, shape=self.shapes[key], source=source)


def is_pretrained(model: torch.nn.Module) -> bool:
    """Whether it is a model of a transformers that publishes its mapping of names."""
    module = sys.modules.get("transformers.modeling_utils")
    if module is None or not isinstance(model, module.PreTrainedModel):
        return False
    return importlib.util.find_spec("transformers.conversion_mapping") is not None


def as_the_model_names_them(
    model: Any, keys: set[str], entries: dict[str, Entry], key_mapping: Mapping[str, str] | None
) -> tuple[dict[str, Entry], dict[str, Conversion]]:
    """By transformers' own mapping. A weight's companions follow it."""
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    mapping = conversion_mapping.get_model_conversion_mapping(model, key_mapping)
    renamings = [x for x in mapping if isinstance(x, loading.WeightRenaming)]
    converters = [x for x in mapping if isinstance(x, loading.WeightConverter)]
    by_pattern = {pattern: x for x in converters for pattern in x.source_patterns}
    scope = model.base_model_prefix, dict.fromkeys(keys, True)
    renamed: dict[str, Entry] = {}
    conversions: dict[str, Conversion] = {}
    placed: set[str] = set()
    companions = {key: weights.companion_keys(entries, key) for key in entries}
    followers = {other for others in companions.values() for other in others.values()}
    for name in sorted(entries, key=lambda x: (x in followers, loading.dot_natural_key(x))):
        if name in placed:
            continue
        key, pattern = loading.rename_source_key(name, renamings, converters, *scope)
        if key not in keys and name in keys:
            key, pattern = name, None
        if key not in keys:
            renamed.setdefault(key if pattern is None else name, entries[name])
            continue
        placed.update(companions[name].values())
        if pattern is None:
            if key in renamed:
                raise CheckpointError(f"both {renamed[key].name} and {name} are the model's {key}")
            renamed[key] = entries[name]
            renamed |= weights.keyed_beside(key, weights.companions_of(entries, name))
            continue
        conversion = conversions.setdefault(key, Conversion(model, by_pattern[pattern], key))
        conversion.members[name] = entries[name], weights.companions_of(entries, name)
        conversion.patterns[name] = pattern
    return renamed, _by_result(conversions, renamed)


def _by_result(
    conversions: dict[str, Conversion], renamed: dict[str, Entry]
) -> dict[str, Conversion]:
    """Those that need no attention to scales go into `renamed` instead."""
    by_result = {}
    for conversion in conversions.values():
        members = conversion.members
        blanks = {name: torch.empty(x.shape, device="meta") for name, (x, _) in members.items()}
        results = conversion.run(blanks)
        conversion.shapes = {key: tuple(result.shape) for key, result in results.items()}
        for key, result in results.items():
            if same := next((name for name in blanks if blanks[name] is result), None):
                renamed[key] = members[same][0]
                renamed |= weights.keyed_beside(key, members[same][1])
            elif FORMAT_KEY in weights.companion_keys(renamed, key):
                renamed[key] = conversion.result(key)  # transformers saved it, and left its scales
            else:
                by_result[key] = conversion
    return by_result


def is_state_dict(checkpoint: Checkpoint, keys: set[str]) -> bool:
    """Whether it was saved straight from the model, and so needs no mapping."""
    entries = checkpoint.entries
    followers = (weights.companion_keys(entries, key).values() for key in keys & entries.keys())
    return "format" not in checkpoint.metadata and entries.keys() <= keys.union(*followers)


def with_scales_named(entries: dict[str, Entry], keys: set[str]) -> dict[str, Entry]:
    """DeepSeek-V4 calls a weight's scale `scale`, which other models use for other things."""

    def named(key: str) -> str:
        stem = key.removesuffix("scale")
        weight = entries.get(f"{stem}weight") if key.endswith(".scale") else None
        is_scale = weight is not None and weight.dtype in (*FP8_CODES, "I8") and key not in keys
        return f"{stem}weight_scale_inv" if is_scale else key

    return {named(key): entry for key, entry in entries.items()}


def without_prefix(
    checkpoint: Checkpoint, entries: dict[str, Entry], keys: set[str]
) -> dict[str, Entry]:
    """A file may hold the model under a prefix, such as ComfyUI's "model.diffusion_model."."""
    if not keys.isdisjoint(entries):
        return entries
    votes = collections.Counter(
        name[: dot + 1]
        for name in entries
        for dot, letter in enumerate(name)
        if letter == "." and name[dot + 1 :] in keys
    )
    best = [prefix for prefix, count in votes.items() if count == max(votes.values())]
    if len(best) > 1:
        raise CheckpointError(f"{checkpoint.path} could hold the model under {some_of(best)}")
    prefix = best[0] if best else ""
    return {name.removeprefix(prefix): x for name, x in entries.items() if name.startswith(prefix)}
