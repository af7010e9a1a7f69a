"""What a checkpoint says about its quantisation, apart from what its tensors show."""

from collections.abc import Mapping
from typing import Any

from torch_fp8_ascend.nn.checkpoint.files import Checkpoint, CheckpointError, Entry, parse_json
from torch_fp8_ascend.nn.checkpoint.publishers import Declared, Rules, method_of, read_config
from torch_fp8_ascend.nn.scheme import FORMAT_KEY, Scheme

# All of these multiply the FP8 values, whatever "inv" suggests.
WEIGHT_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight", "qscale_weight")
COMFY_MARKER = "scaled_fp8"
COMFY_SETTINGS = "comfy_quant"
MODELSLIM_FILE, MODELOPT_FILE = "quant_model_description.json", "hf_quant_config.json"
_COMFY_METADATA = "_quantization_metadata"


class Declarations:
    """Reads everything that covers the whole checkpoint, and refuses a scheme it does not know."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        source, self.config = find_config(checkpoint)
        self._rules = read_config(self.config, source) if self.config else Rules()
        self.method = method_of(self.config) if self.config else None
        self._comfy_layers: dict[str, Declared] = {}
        if comfy := checkpoint.metadata.get(_COMFY_METADATA):
            layers = parse_json(_COMFY_METADATA, comfy).get("layers", {})
            self._comfy_layers = {name: _comfy(name, layer) for name, layer in layers.items()}
        self._is_declared = bool(self.config or comfy)
        self.cover(checkpoint.entries)

    def cover(self, entries: Mapping[str, Entry]) -> None:
        """Only these count as signs of a scheme, since a file may hold other models too."""
        # Only a checkpoint with no sign of scales anywhere is read as plain FP8 values.
        self.promises_scales = self._is_declared or shows_scales(entries)
        marker = entries.get(COMFY_MARKER)
        self._comfy_weight_only = marker is not None and marker.shape == (2,)

    def of(self, weight: Entry, companions: Mapping[str, Entry], name: str) -> Declared:
        """For the layer that the model calls `name`."""
        if record := companions.get(FORMAT_KEY):
            scheme = Scheme.from_record(record.name, record.read())
            return Declared(scheme.recipe, scheme.activations)
        in_file = weight.name.rpartition(".")[0]
        if settings := companions.get(COMFY_SETTINGS):
            return _comfy(in_file, parse_json(settings.name, bytes(settings.read().tolist())))
        if self._comfy_layers:
            if comfy := self._comfy_layers.get(in_file) or self._comfy_layers.get(name):
                return comfy
        elif self._comfy_weight_only:
            return Declared(activations="weight_only")
        return self._rules.of(in_file, name)


def shows_scales(entries: Mapping[str, Entry]) -> bool:
    signs = (*WEIGHT_SCALES, FORMAT_KEY, COMFY_MARKER, COMFY_SETTINGS)
    return any(key.endswith(signs) for key in entries)


def find_config(checkpoint: Checkpoint) -> tuple[str, Any]:
    """The name of the file that describes the quantisation, and what it says.

    ModelSlim's goes first, since it copies config.json from the model that it was given.
    """
    if description := checkpoint.beside(MODELSLIM_FILE):
        return MODELSLIM_FILE, description | {"quant_method": "ascend"}
    if config := _quantization_config(checkpoint.beside("config.json")):
        return "config.json", config
    return MODELOPT_FILE, checkpoint.beside(MODELOPT_FILE)


def declared_schemes(settings: dict[str, Any]) -> list[Scheme]:
    """The schemes that a config.json allows its layers. Empty if it declares none that loads."""
    try:
        if not isinstance(config := _quantization_config(settings), dict):
            return []
        rules = read_config({"quant_method": method_of(config) or "fp8"} | config)
    except CheckpointError:
        return []
    every = rules.default, *rules.by_name.values(), *rules.by_pattern.values()
    schemes = (
        Scheme(declared.recipe_for(recipe), declared.activations or "dynamic")
        for declared in [x for x in every if x.recipe] or [rules.default]
        for recipe in ([declared.recipe] if declared.recipe else ["tensorwise", "rowwise"])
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


def _comfy(name: str, settings: Any) -> Declared:
    settings = settings if isinstance(settings, dict) else {"format": settings}
    if (kind := settings.get("format")) not in ("float8_e4m3fn", "float8_e5m2"):
        raise CheckpointError(
            f"unknown quantisation scheme for {name}: "
            f"format must be 'float8_e4m3fn' or 'float8_e5m2', but is {kind!r}"
        )
    return Declared(
        activations="weight_only" if settings.get("full_precision_matrix_mult") else None
    )
