"""Reads each publisher's description of how a checkpoint is quantised."""

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch_fp8_ascend.nn.checkpoint.files import CheckpointError
from torch_fp8_ascend.scaling.errors import one_of

# For a model that no standard format can hold. Other readers refuse it, and name this package.
OWN_CONFIG = {"quant_method": "fp8", "activation_scheme": "torch_fp8_ascend"}
Config = dict[str, Any]


@dataclass(frozen=True)
class Declared:
    """None leaves the choice to the tensors."""

    recipe: str | None = None
    activations: str | None = None
    per_token: bool = False
    block_rows: int = 1  # the rows that share a stored scale of "1x128" or "1x32"

    def recipe_for(self, stored: str) -> str:
        """One scale for a weight is repeated for each row, if inputs get one for each token."""
        return "rowwise" if stored == "tensorwise" and self.per_token else stored


@dataclass(frozen=True)
class Rules:
    default: Declared = Declared()
    by_name: dict[str, Declared] = field(default_factory=dict)
    by_pattern: dict[str, Declared] = field(default_factory=dict)

    def of(self, *names: str) -> Declared:
        """For a layer with these names. A name goes before a pattern."""
        named = (self.by_name[name] for name in names if name in self.by_name)
        if found := next(named, None):
            return found
        fits = (x for p, x in self.by_pattern.items() if any(re.match(p, name) for name in names))
        return next(fits, self.default)


def read_config(config: Any, source: str = "config.json") -> Rules:
    """Refuses a scheme that it does not know."""
    try:
        method = method_of(config)
        _known({"quant_method": method}, "quant_method", tuple(READERS))
        _known(config, "transform_config", (None, {}))  # rotated weights need rotated inputs
        return READERS[method](config)
    except CheckpointError as error:
        raise CheckpointError(f"unknown quantisation scheme in {source}: {error}") from None
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        what = f"the quantization_config in {source}" if source == "config.json" else source
        raise CheckpointError(f"{what} is malformed: {error!r}") from error


def method_of(config: Config) -> Any:
    """ModelSlim and ModelOpt do not always name themselves."""
    if "model_quant_type" in config or any(key.endswith(".weight") for key in config):
        return "ascend"
    unnamed = "modelopt" if "quant_algo" in config or "quantization" in config else None
    return config.get("quant_method", unnamed)


def _fp8(config: Config) -> Rules:
    if config == OWN_CONFIG:
        return Rules()
    for key in ("expert_dtype", "store_dtype"):
        _known(config, key, ("fp8", None))
    activations = _known(config, "activation_scheme", ("dynamic", "static", None))
    if config.get("weight_block_size") is None:
        return Rules(Declared("1x32" if config["quant_method"] == "mxfp8" else None, activations))
    return Rules(_blocks(config, "weight_block_size", activations))


def _blocks(settings: Config, key: str, activations: str | None) -> Declared:
    rows, span = map(int, _known(settings, key, ([128, 128], [1, 128], [1, 32], [32, 32])))
    if rows == 128:
        return Declared("128x128", activations)
    return Declared(f"1x{span}", activations, block_rows=rows)


def _compressed_tensors(config: Config) -> Rules:
    groups = [group for group in config["config_groups"].values() if group.get("weights")]
    targets = {name: _compressed_group(group) for group in groups for name in group["targets"]}
    patterns = {
        re.compile(x[3:]).pattern: targets.pop(x) for x in sorted(targets) if x[:3] == "re:"
    }
    return Rules(targets.pop("Linear", Declared()), targets, patterns)


def _compressed_group(group: Config) -> Declared:
    weights, inputs = group["weights"], group.get("input_activations")
    for side in filter(None, (weights, inputs)):
        _known(side, "type", ("float",))
        _known(side, "num_bits", (8,))
        _known(side, "symmetric", (True, None))
    activations = "weight_only"
    if inputs:
        activations = "dynamic" if _known(inputs, "dynamic", (True, False, None)) else "static"
    strategy = _known(weights, "strategy", ("tensor", "channel", "block", "group"))
    if strategy == "block":
        return _blocks(weights, "block_structure", activations)
    if strategy == "group":
        return Declared(f"1x{int(_known(weights, 'group_size', (128, 32)))}", activations)
    return _whole_rows(strategy, activations, (inputs or {}).get("strategy"))


def _whole_rows(of_weights: str, activations: str, of_inputs: str | None) -> Declared:
    """From each side's granularity, as compressed-tensors or Quark spells it."""
    per_tensor = "tensor", "per_tensor"
    per_token = activations == "dynamic" and of_inputs not in per_tensor
    return Declared("tensorwise" if of_weights in per_tensor else "rowwise", activations, per_token)


_MODELSLIM = {
    "W8A8_MXFP8": Declared("1x32", "dynamic"),
    "W8A8FP8_DYNAMIC": Declared("rowwise", "dynamic"),
}


def _modelslim(config: Config) -> Rules:
    """The description gives the type of each tensor."""
    weights = [key for key in config if key.endswith(".weight")]
    kinds = {
        key.removesuffix(".weight"): _known(config, key, (*_MODELSLIM, "FLOAT")) for key in weights
    }
    if "W8A8_MXFP8" in kinds.values():
        _known(config, "group_size", (32, 0, None))  # 0 stands for "not set"
    layers = {name: _MODELSLIM[kind] for name, kind in kinds.items() if kind != "FLOAT"}
    return Rules(_MODELSLIM.get(config.get("model_quant_type", ""), Declared()), layers)


_MODELOPT = {
    "FP8": Declared("tensorwise", "static"),
    "FP8_PER_CHANNEL_PER_TOKEN": Declared("rowwise", "dynamic"),
    "FP8_PB_WO": Declared("128x128", "dynamic"),
    "FP8_BLOCK_SCALES": Declared("128x128", "dynamic"),
    "MXFP8": Declared("1x32", "dynamic"),
    "MIXED_PRECISION": Declared(),
}


def _modelopt(config: Config) -> Rules:
    def declared(settings: Config) -> Declared:
        algorithm = {"quant_algo": str(settings["quant_algo"]).upper()}
        return _MODELOPT[_known(algorithm, "quant_algo", tuple(_MODELOPT))]

    config = config.get("quantization", config)
    _known(config, "moe_quant_algo", (*_MODELOPT, None))
    # One name may stand for all the experts of a layer.
    layers = (config.get("quantized_layers") or {}).items()
    patterns = {rf"{re.escape(name)}(\.|$)": declared(layer) for name, layer in layers}
    return Rules(declared(config), by_pattern=patterns)


def _quark(config: Config) -> Rules:
    def declared(settings: Config) -> Declared:
        weights, inputs = settings.get("weight"), settings.get("input_tensors")
        if not weights:
            return Declared()
        for side in filter(None, (weights, inputs)):
            _known(side, "dtype", ("fp8_e4m3", "fp8_e5m2"))
        activations = ("dynamic" if inputs["is_dynamic"] else "static") if inputs else "weight_only"
        scheme = _known(weights, "qscheme", ("per_tensor", "per_channel", "per_block"))
        if scheme == "per_block":
            return _blocks(weights, "block_size", activations)
        return _whole_rows(scheme, activations, (inputs or {}).get("qscheme"))

    layers = (config.get("layer_quant_config") or {}).items()
    patterns = {fnmatch.translate(pattern): declared(layer) for pattern, layer in layers}
    return Rules(declared(config["global_quant_config"]), by_pattern=patterns)


def _auto_round(config: Config) -> Rules:
    _known(config, "bits", (8,))
    activations = "weight_only" if config.get("act_bits") == 16 else "dynamic"
    if _known(config, "data_type", ("mx_fp", "fp", "fp8")) != "mx_fp":
        return Rules(_blocks(config, "group_size", activations))
    _known(config, "group_size", (32,))
    return Rules(Declared("1x32", activations))


def _known(settings: Config, key: str, accepted: tuple[Any, ...]) -> Any:
    if (value := settings.get(key)) not in accepted:
        choices = one_of(repr(choice) for choice in accepted if choice is not None)
        raise CheckpointError(f"{key} must be {choices}, but is {value!r}")
    return value


READERS: dict[str, Callable[[Config], Rules]] = {
    "fp8": _fp8,
    "mxfp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "ascend": _modelslim,
    "modelslim": _modelslim,
    "modelopt": _modelopt,
    "fbgemm_fp8": lambda config: Rules(Declared("rowwise", "dynamic")),
    "quark": _quark,
    "auto-round": _auto_round,
}
