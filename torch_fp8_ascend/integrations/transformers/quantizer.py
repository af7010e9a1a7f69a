"""Loads one checkpoint: the FP8 layers itself, and all other tensors through transformers."""

import copy
import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from torch_fp8_ascend import backends
from torch_fp8_ascend.integrations.transformers import sharding
from torch_fp8_ascend.nn import surgery
from torch_fp8_ascend.nn.checkpoint import declared
from torch_fp8_ascend.nn.checkpoint.files import Checkpoint, CheckpointError, Entry, some_of
from torch_fp8_ascend.nn.checkpoint.layers import Layer
from torch_fp8_ascend.nn.checkpoint.matching import Plan, match
from torch_fp8_ascend.nn.scheme import FORMAT_KEY
from torch_fp8_ascend.ops import overrides


class Settings(QuantizationConfigMixin):
    """The checkpoint's own description. transformers adapts some models to its method."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.__dict__.update({"quant_method": "fp8"} | copy.deepcopy(config))


class Quantizer(HfQuantizer):
    is_trainable = is_compileable = True  # the weights are frozen, and adapters train

    def __init__(self, checkpoint: Checkpoint, key_mapping: Mapping[str, str] | None) -> None:
        source, config = declared.find_config(checkpoint)
        super().__init__(Settings(config if source == "config.json" else {}))
        self._pending: Any = checkpoint, key_mapping
        self._plan = Plan()

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        """Puts in blank layers, so that transformers plans devices and ranks by their sizes."""
        del model.config.transformers_weights
        (checkpoint, key_mapping), self._pending = self._pending, None
        ties = model.all_tied_weights_keys
        with torch.device("cpu"):
            self._plan = match(model, checkpoint, key_mapping, ties)
        _check_complete(model, checkpoint, self._plan.missing)
        for layer in self._plan.layers:
            module: Any = layer.blank()
            if "weight" in layer.parts:
                module.bias = layer.old.bias
            sharding.show_weights(module, layer)
            surgery.replace(model, layer.names, module)
        untied = {f"{name}.weight" for layer in self._plan.layers for name in layer.names}
        for target in [target for target, source in ties.items() if untied & {target, source}]:
            del ties[target]
        model._fp8_quantizer = self

    def load(self, stock: Callable[..., Any], model: Any, settings: Any) -> Any:
        plan, self._plan = self._plan, Plan()  # a model that holds no open file can be copied
        sharding.check_kinds(model)
        devices = [_device_of(layer, settings.device_map) for layer in plan.layers]
        layers = [sharding.take_shard(model.get_submodule(x.names[0]), x) for x in plan.layers]
        entries = plan.leftovers | {key: entry for key, (entry, _) in plan.tensors.items()}
        tensors = {key: _Slice(entry) for key, entry in entries.items()}
        records = {key for key in model.state_dict() if key.endswith(FORMAT_KEY)}
        expected = [key for key in model.state_dict() if key not in records]
        # The tensors have the model's names already.
        settings = dataclasses.replace(settings, weight_mapping=[])
        report, offloaded = stock(model, tensors, None, settings, expected)
        report.missing_keys -= records
        model._weight_conversions = None  # so that saving restores the publisher's names
        for layer, device in zip(tqdm(layers, desc="Loading FP8 layers"), devices, strict=True):
            _fill(model.get_submodule(layer.names[0]), layer, device)
        return report, offloaded


@dataclasses.dataclass(frozen=True)
class _Slice:
    """What transformers uses of a safetensors slice."""

    entry: Entry

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.entry.read()[index].contiguous()

    def get_dtype(self) -> str:
        return self.entry.dtype

    def get_shape(self) -> list[int]:
        return list(self.entry.shape)


def is_served(device: Any) -> bool:
    if device in ("disk", "meta") or not overrides.is_installed(torch.device(device).type):
        return False
    return backends.target_for(torch.device(device)) is not None


def _check_complete(model: Any, checkpoint: Checkpoint, missing: list[str]) -> None:
    """A new head may be missing. A tensor of a numbered layer would be filled with noise."""
    ties, optional = model.all_tied_weights_keys, model._keys_to_ignore_on_load_missing or ()
    lacking = [
        key
        for key in missing
        if re.search(r"\.\d+\.", key) and key not in {*ties, *ties.values()}
        if not any(re.search(pattern, key) for pattern in optional)
    ]
    if lacking:
        raise CheckpointError(f"{checkpoint.path} lacks the model's {some_of(lacking)}")


def _device_of(layer: Layer, device_map: dict[str, Any] | None) -> torch.device:
    device_map = device_map or {"": "cpu"}
    device = get_device(device_map, f"{layer.names[0]}.weight")
    is_host = {x: x == "disk" or torch.device(x).type == "cpu" for x in device_map.values()}
    if "disk" in is_host or (is_host[device] and not all(is_host.values())):
        name = next((name for name, x in device_map.items() if x == "disk"), layer.names[0])
        raise NotImplementedError(
            f"device_map offloads {name or 'the model'} to the {device_map.get(name, device)}, "
            "which an FP8 model does not support: give it more devices, or raise max_memory"
        )
    return torch.device(device)


def _fill(module: Any, layer: Layer, device: torch.device) -> None:
    # A chip with no FP8 unit gains nothing from quantising its inputs.
    target = is_served(device) and backends.target_for(device)
    if target and target.fp8 != "dot":
        layer.scheme = dataclasses.replace(layer.scheme, activations="weight_only")
    module.recipe, module.activations = layer.scheme.recipe, layer.scheme.activations
    with torch.device("cpu"):
        module._buffers.update(layer.read(device))
    module._lay_out()
    for owner in module, *module.buffers():
        owner._is_hf_initialized = True
