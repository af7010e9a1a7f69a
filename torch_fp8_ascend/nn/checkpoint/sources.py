"""Where each of a model's tensors comes from: one stored tensor, or a conversion of several."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import torch

from torch_fp8_ascend.nn.checkpoint import names, weights
from torch_fp8_ascend.nn.checkpoint.assembly import Assembly, trace_rows
from torch_fp8_ascend.nn.checkpoint.declared import COMFY_MARKER, Declarations
from torch_fp8_ascend.nn.checkpoint.files import FP8_CODES, Checkpoint, CheckpointError, Entry, Lazy
from torch_fp8_ascend.nn.checkpoint.names import Conversion
from torch_fp8_ascend.nn.checkpoint.publishers import OWN_CONFIG
from torch_fp8_ascend.nn.checkpoint.weights import Companions, Fp8Weight
from torch_fp8_ascend.nn.scheme import FORMAT_KEY


class Sources:
    """A checkpoint under the model's keys. It notes what is used, to tell what is left over."""

    def __init__(
        self,
        model: torch.nn.Module,
        keys: set[str],
        checkpoint: Checkpoint,
        key_mapping: Mapping[str, str] | None,
    ) -> None:
        self.declarations = Declarations(checkpoint)
        self._keys, self._fp8_stems = keys, set[str]()
        self._used: set[Entry] = set()
        self._conversions: dict[str, Conversion] = {}
        entries = names.with_scales_named(checkpoint.entries, keys)
        as_they_are = self.declarations.config == OWN_CONFIG or names.is_state_dict(
            checkpoint, keys
        )
        if names.is_pretrained(model) and not as_they_are:
            entries, self._conversions = names.as_the_model_names_them(
                model, keys, entries, key_mapping
            )
        self.entries = names.without_prefix(checkpoint, entries, keys)
        converted = {
            f"{name}.{companion}": entry
            for conversion in dict.fromkeys(self._conversions.values())
            for name, (_, companions) in conversion.members.items()
            for companion, entry in companions.items()
        }
        self.declarations.cover(self.entries | converted)

    def __contains__(self, key: str) -> bool:
        return key in self.entries or key in self._conversions

    def header(self, key: str) -> Entry:
        """Its name, dtype and shape. Reading it applies no scale."""
        return self._conversions[key].result(key) if key in self._conversions else self.entries[key]

    def has_fp8(self, key: str) -> bool:
        return any(entry.dtype in FP8_CODES for entry, _ in self._members(key).values())

    def has_record(self, key: str) -> bool:
        """Whether one of our layers saved it."""
        return FORMAT_KEY in weights.companion_keys(self.entries, key)

    def assembly(self, key: str, transposed: bool, twins: Iterable[str] = ()) -> Assembly | None:
        """None unless it is whole rows of FP8 matrices. `transposed` is how the model holds it.

        A layer whose weight is stored under a twin's key may still have scales of its own.
        """
        members = self._members(key)
        if any(x.dtype not in FP8_CODES or len(x.shape) not in (2, 3) for x, _ in members.values()):
            return None
        if key not in self._conversions:
            entry, companions = members[key]
            for twin in twins:
                companions |= weights.companions_of(self.entries, twin)
            matrices = self._describe(key, entry, companions, transposed)
            return Assembly.of(matrices, is_stack=len(entry.shape) == 3)
        # The conversion may transpose, so only one way of reading the file gives whole rows.
        return self._trace(key, False, transposed) or self._trace(key, True, transposed)

    def wide(self, key: str, dtype: torch.dtype, transposed: bool = False) -> Entry:
        """The tensor with its scales applied. One that has none keeps the file's dtype."""
        header = self.header(key)
        if len(header.shape) == 3 and (stack := self._scaled_stack(key, transposed)):
            stored = Lazy(lambda: stack.expanded(dtype).mT if transposed else stack.expanded(dtype))
            return replace(header, dtype="F32", source=stored)
        parts = {name: self._expanded(key, *x, dtype) for name, x in self._members(key).items()}
        if key not in self._conversions:
            return parts[key]
        run = self._conversions[key].run
        stored = Lazy(lambda: run({name: x.read().to(dtype) for name, x in parts.items()})[key])
        return replace(header, dtype="F32", source=stored)

    def leftovers(self) -> dict[str, Entry]:
        """What the model has no place for. It is refused if it would change a layer's results."""
        left = {
            key: entry
            for key, entry in self.entries.items()
            if key not in self._keys and key != COMFY_MARKER and entry not in self._used
        }
        for key, entry in left.items():
            last = entry.name.rpartition(".")[2]
            in_fp8_layer = entry.name.removesuffix(last) in self._fp8_stems
            # ModelSlim moves outliers into a bias that it adds to a norm.
            is_new_bias = last == "bias" and f"{key.removesuffix(last)}weight" in self._keys
            if (in_fp8_layer and last not in weights.CACHE_SCALES) or (
                is_new_bias and self.declarations.method == "ascend" and entry.read().any()
            ):
                raise CheckpointError(
                    "unknown quantisation scheme, or another model: "
                    f"the layer has no place for {entry.name}"
                )
        return left

    def _members(self, key: str) -> dict[str, tuple[Entry, Companions]]:
        if key in self._conversions:
            return self._conversions[key].members
        return {key: (self.entries[key], weights.companions_of(self.entries, key))}

    def _scaled_stack(self, key: str, transposed: bool) -> Assembly | None:
        """A convolution's weight has three dimensions too, and is no stack."""
        is_scaled = any(companions for _, companions in self._members(key).values())
        return self.assembly(key, transposed) if is_scaled and not key.endswith("weight") else None

    def _note(self, entry: Entry, companions: Companions) -> None:
        self._used.update(companions.values())
        for tensor in entry, *companions.values():
            if entry.name.rpartition(".")[2] == "weight":
                self._fp8_stems.add(tensor.name.removesuffix(tensor.name.rpartition(".")[2]))

    def _describe(
        self, key: str, entry: Entry, companions: Companions, transposed: bool
    ) -> list[Fp8Weight]:
        self._note(entry, companions)
        declared = self.declarations.of(entry, companions, key.rpartition(".")[0])
        needs_scale = self.declarations.promises_scales
        return weights.describe_matrices(entry, companions, declared, needs_scale, transposed)

    def _trace(self, key: str, from_transposed: bool, to_transposed: bool) -> Assembly | None:
        conversion = self._conversions[key]

        def rearrange(probes: names.Tensors) -> names.Tensors:
            given = {name: x.mT if from_transposed else x for name, x in probes.items()}
            return {key: conversion.run(given)[key].transpose(-1, -2 if to_transposed else -1)}

        shapes = {name: entry.shape for name, (entry, _) in conversion.members.items()}
        if from_transposed:
            shapes = {name: (*x[:-2], x[-1], x[-2]) for name, x in shapes.items()}

        def describe() -> list[Fp8Weight]:
            members = conversion.members.values()
            return [x for member in members for x in self._describe(key, *member, from_transposed)]

        return (trace_rows(shapes, rearrange, describe) or {}).get(key)

    def _expanded(
        self, key: str, entry: Entry, companions: Companions, dtype: torch.dtype
    ) -> Entry:
        if entry.dtype not in FP8_CODES:
            weights.check_wide(entry, companions)
            return entry
        if entry.name.rpartition(".")[2] != "weight":
            if companions.keys() - {FORMAT_KEY}:
                raise CheckpointError(
                    f"unknown quantisation scheme: {entry.name} has scales, "
                    "but is no layer's weight"
                )
            return entry
        self._note(entry, companions)
        declared = self.declarations.of(entry, companions, key.rpartition(".")[0])
        needs_scale = self.declarations.promises_scales and len(entry.shape) == 2
        weight = weights.describe_weight(entry, companions, declared, needs_scale)
        if weight.scale is None:
            return entry
        return replace(entry, dtype="F32", source=Lazy(lambda: weight.expanded(dtype)))
