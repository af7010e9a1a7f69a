"""What a checkpoint says about its quantisation, apart from what its tensors show."""

import re
from dataclasses import dataclass
from typing import Any

from torch_fp8_ascend.nn.checkpoint.files import Checkpoint, CheckpointError, Entry, parse_json
from torch_fp8_ascend.nn.scheme import FORMAT_KEY, Scheme
from torch_fp8_ascend.scaling.errors import one_of

# All three multiply the FP8 values, whatever "inv" suggests.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")
COMFY_MARKER = "scaled_fp8"
COMFY_SETTINGS = "comfy_quant"
_COMFY_METADATA = "_quantization_metadata"


@dataclass(frozen=True)
class Declared:
    """None leaves the choice to the tensors."""

    recipe: str | None = None
    activations: str | None = None
    per_token: bool = False


class Declarations:
    """Reads everything that covers the whole checkpoint, and refuses a scheme it does not know."""

    def __init__(self, checkpoint: Checkpoint, entries: dict[str, Entry]) -> None:
        config = _quantization_config(checkpoint.config)
        self._default, self._targets = _read_config(config) if config else (Declared(), {})
        self._comfy_layers: dict[str, Declared] = {}
        comfy = checkpoint.metadata.get(_COMFY_METADATA)
        signs = (*WEIGHT_SCALES, FORMAT_KEY, COMFY_MARKER, COMFY_SETTINGS)
        # Only a checkpoint with no sign of scales anywhere is read as plain FP8 values.
        self.promises_scales = bool(config or comfy) or any(key.endswith(signs) for key in entries)
        if comfy:
            layers = parse_json(_COMFY_METADATA, comfy).get("layers", {})
            self._comfy_layers = {name: _comfy(name, layer) for name, layer in layers.items()}
        elif COMFY_MARKER in entries and entries[COMFY_MARKER].shape == (2,):
            self._default = Declared(activations="weight_only")  # ComfyUI's sign for that

    def of(self, weight: Entry, entries: dict[str, Entry], stem: str) -> Declared:
        """For the layer whose keys begin with `stem`."""
        if record := entries.get(stem + FORMAT_KEY):
            scheme = Scheme.from_record(record.name, record.read())
            return Declared(scheme.recipe, scheme.activations)
        name = weight.name.rpartition(".")[0]
        if settings := entries.get(stem + COMFY_SETTINGS):
            return _comfy(name, parse_json(settings.name, bytes(settings.read().tolist())))
        if comfy := self._comfy_layers.get(name) or self._comfy_layers.get(stem[:-1]):
            return comfy
        # compressed-tensors prefers a layer's name to a pattern, and a pattern to its class.
        patterns = [t for t in sorted(self._targets) if t[:3] == "re:" and re.match(t[3:], name)]
        targets = (self._targets.get(target) for target in (name, *patterns, "Linear"))
        return next(filter(None, targets), self._default)


def declared_schemes(settings: dict[str, Any]) -> list[Scheme]:
    """Those that a model's layers may have, by its config.json alone. None if we cannot load it."""
    try:
        if not isinstance(config := _quantization_config(settings), dict):
            return []
        default, targets = _read_config({"quant_method": "fp8"} | config)
    except CheckpointError:
        return []
    schemes = (
        Scheme(
            "rowwise" if x.per_token and recipe == "tensorwise" else recipe,
            x.activations or "dynamic",
        )
        for x in [x for x in targets.values() if x.recipe] or [default]
        for recipe in ([x.recipe] if x.recipe else ["tensorwise", "rowwise"])
    )
    return list(dict.fromkeys(schemes))


def _quantization_config(settings: dict[str, Any]) -> Any:
    """A model with several parts may keep it with one of them, such as under `text_config`."""
    if config := settings.get("quantization_config") or settings.get("compression_config"):
        return config
    parts = {key: _quantization_config(x) for key, x in settings.items() if isinstance(x, dict)}
    found = {key: config for key, config in parts.items() if config}
    if any(config != next(iter(found.values())) for config in found.values()):
        raise CheckpointError(f"config.json quantises {' and '.join(found)} in different ways")
    return next(iter(found.values()), None)


def _read_config(config: Any) -> tuple[Declared, dict[str, Declared]]:
    """What holds by default, and for each of compressed-tensors' targets."""
    try:
        method = _known(config, "quant_method", ("fp8", "compressed-tensors"))
        _known(config, "transform_config", (None, {}))  # rotated weights need rotated inputs
        if method == "fp8":
            blocks = _known(config, "weight_block_size", ([128, 128], [1, 128], None))
            scheme = _known(config, "activation_scheme", ("dynamic", "static", None))
            return Declared(blocks and ("1x128" if blocks[0] == 1 else "128x128"), scheme), {}
        groups = config["config_groups"].values()
        return Declared(), {x: _compressed_tensors(g) for g in groups for x in g["targets"]}
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"the quantization_config in config.json is malformed: {error!r}"
        ) from error


def _compressed_tensors(group: dict[str, Any]) -> Declared:
    weights, inputs = group.get("weights"), group.get("input_activations")
    if not weights:  # a group for attention's caches
        return Declared()
    for side in filter(None, (weights, inputs)):
        _known(side, "type", ("float",))
        _known(side, "num_bits", (8,))
        _known(side, "symmetric", (True, None))
    strategy = _known(weights, "strategy", ("tensor", "channel", "block", "group"))
    if strategy == "block":
        _known(weights, "block_structure", ([128, 128],))
    if strategy == "group":
        recipe = "1x128" if _known(weights, "group_size", (128, 32)) == 128 else "1x32"
    else:
        recipe = {"tensor": "tensorwise", "channel": "rowwise", "block": "128x128"}[strategy]
    if not inputs:
        return Declared(recipe, "weight_only")
    if _known(inputs, "dynamic", (True, False, None)):
        return Declared(recipe, "dynamic", per_token=inputs.get("strategy") != "tensor")
    return Declared(recipe, "static")


def _comfy(name: str, settings: Any) -> Declared:
    settings = settings if isinstance(settings, dict) else {"format": settings}
    _known(settings, "format", ("float8_e4m3fn", "float8_e5m2"), f"for {name}")
    return Declared(
        activations="weight_only" if settings.get("full_precision_matrix_mult") else None
    )


def _known(
    settings: dict[str, Any], key: str, accepted: tuple[Any, ...], where: str = "in config.json"
) -> Any:
    if (value := settings.get(key)) not in accepted:
        choices = one_of(repr(choice) for choice in accepted if choice is not None)
        raise CheckpointError(
            f"unknown quantisation scheme {where}: {key} must be {choices}, but is {value!r}"
        )
    return value
