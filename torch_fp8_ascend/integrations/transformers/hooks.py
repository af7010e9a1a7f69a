"""Decides which calls of `from_pretrained` are ours, and finds their files."""

import contextlib
import contextvars
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.hub import cached_files

from torch_fp8_ascend.integrations.transformers.quantizer import Quantizer, is_served
from torch_fp8_ascend.nn.checkpoint import declared, publishers
from torch_fp8_ascend.nn.checkpoint.files import (
    Checkpoint,
    CheckpointError,
    open_checkpoint,
    shards_of,
)
from torch_fp8_ascend.nn.checkpoint.weights import is_fp8_weight

Stock = Callable[..., Any]
_STEMS = ("model", "quant_model_weights", "quant_model_weight")  # the others are ModelSlim's
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


@dataclass(frozen=True)
class _Call:
    name: Any
    options: dict[str, Any]
    open_files: contextlib.ExitStack

    def fetch(self, *files: str) -> list[Path]:
        """Those that exist, in the folder or on the Hub."""
        options = {key: x for key in _HUB_OPTIONS if (x := self.options.get(key)) is not None}
        found = cached_files(
            self.name, [*files], _raise_exceptions_for_missing_entries=False, **options
        )
        return [Path(path) for path in found or ()]


_call: contextvars.ContextVar[_Call] = contextvars.ContextVar("from_pretrained")


def around(
    stock: Stock, cls: type, pretrained_model_name_or_path: Any, *args: Any, **options: Any
) -> Any:
    with contextlib.ExitStack() as stack:
        token = _call.set(_Call(pretrained_model_name_or_path, options, stack))
        stack.callback(_call.reset, token)
        return stock(cls, pretrained_model_name_or_path, *args, **options)


def choose_quantizer(
    stock: Stock, config: Any, requested: Any, device_map: Any, *args: Any, **options: Any
) -> Any:
    call = _call.get(None)
    checkpoint = _open(call, config) if call and requested is None else None
    if not (call and checkpoint and _is_ours(checkpoint, device_map)):
        return stock(config, requested, device_map, *args, **options)
    # transformers insists on finding a file, though it will be given every tensor.
    config.transformers_weights = next(iter(checkpoint.entries.values())).path.name
    wide = [x for x in checkpoint.entries.values() if x.dtype in _DTYPES and "scale" not in x.name]
    if config.dtype is None and wide:
        config.dtype = _DTYPES[max(wide, key=lambda x: torch.Size(x.shape).numel()).dtype]
    return Quantizer(checkpoint, call.options.get("key_mapping")), config, device_map


def load_weights(stock: Stock, model: Any, *args: Any, **options: Any) -> Any:
    """Adapters are loaded through this function too."""
    if quantizer := vars(model).pop("_fp8_quantizer", None):
        return quantizer.load(stock, model, args[2])
    return stock(model, *args, **options)


def _open(call: _Call, config: Any) -> Checkpoint | None:
    """The checkpoint, if it has FP8 weights. Only headers are read."""
    options = call.options
    if call.name is None or options.get("gguf_file") or options.get("use_safetensors") is False:
        return None
    if os.path.isfile(call.name):
        return None
    variant = f".{options['variant']}" if options.get("variant") else ""
    forms = f"{variant}.safetensors", f".safetensors.index{variant}.json"
    explicit = getattr(config, "transformers_weights", None)
    files = [explicit] if explicit else [stem + form for stem in _STEMS for form in forms]
    source = next((path for file in files for path in call.fetch(file)), None)
    if source is None or source.suffix not in (".json", ".safetensors"):
        return None
    try:
        if source.suffix == ".json":
            call.fetch(*(shard.name for shard in shards_of(source)))
        checkpoint = open_checkpoint(source, call.open_files)
    except (CheckpointError, FileNotFoundError):
        method = dict(getattr(config, "quantization_config", None) or {}).get("quant_method")
        if method in publishers.READERS or source.name.startswith(_STEMS[1:]):
            raise
        return None  # nothing says that it is FP8, so transformers judges it
    if not any(map(is_fp8_weight, checkpoint.entries.values())):
        return None
    for description in "config.json", declared.MODELSLIM_FILE, declared.MODELOPT_FILE:
        call.fetch(description)
    return checkpoint


def _is_ours(checkpoint: Checkpoint, device_map: Any) -> bool:
    """On any device, we take what transformers would load with no scales."""
    source, config = declared.find_config(checkpoint)
    method = config.get("quant_method") if isinstance(config, dict) else None
    if source != "config.json" or method not in AUTO_QUANTIZER_MAPPING:
        if config or declared.shows_scales(checkpoint.entries):
            return True
    elif method not in publishers.READERS:
        return False
    if isinstance(device_map, str):  # such as "auto"
        return is_served(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    return config == publishers.OWN_CONFIG or any(
        map(is_served, (device_map or {"": "cpu"}).values())
    )
