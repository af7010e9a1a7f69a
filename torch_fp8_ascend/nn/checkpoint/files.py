"""Finds a checkpoint's safetensors files, and reads them one tensor at a time."""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

FP8_CODES = ("F8_E4M3", "F8_E5M2")
FLOAT_CODES = ("F64", "F32", "F16", "BF16", *FP8_CODES)


class CheckpointError(RuntimeError, ValueError):
    """`load_state_dict` raises the first of these for a bad checkpoint, and readers the second."""


@dataclass(frozen=True)
class Entry:
    """A tensor that has not been read yet."""

    name: str
    dtype: str  # safetensors' code, such as "F8_E4M3"
    shape: tuple[int, ...]
    path: Path
    file: Any

    def read(self) -> torch.Tensor:
        from safetensors import SafetensorError

        try:
            return self.file.get_tensor(self.name)
        except SafetensorError as error:
            raise CheckpointError(f"cannot read {self.name} from {self.path}: {error}") from error


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    entries: dict[str, Entry]
    metadata: dict[str, str]
    config: dict[str, Any]  # the config.json beside it, if there is one


def open_checkpoint(path: Path, open_files: contextlib.ExitStack) -> Checkpoint:
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    source = _source_in(path) if path.is_dir() else path
    shards = _shards_of(source) if source.suffix == ".json" else {source: set()}
    entries: dict[str, Entry] = {}
    metadata: dict[str, str] = {}
    indexed = set().union(*shards.values())  # an index may leave out a tensor, even a scale
    for shard, listed in shards.items():
        file = open_files.enter_context(_open(shard))
        metadata |= file.metadata() or {}
        held = file.offset_keys()
        if absent := sorted(listed - set(held)):
            raise CheckpointError(f"{shard} lacks {some_of(absent)}, which {source.name} lists")
        for name in (name for name in held if name in listed or name not in indexed):
            if name in entries:
                raise CheckpointError(f"both {entries[name].path} and {shard} hold {name}")
            part = file.get_slice(name)
            entries[name] = Entry(name, part.get_dtype(), tuple(part.get_shape()), shard, file)
    config = source.with_name("config.json")
    settings = parse_json(config, config.read_bytes()) if config.exists() else {}
    return Checkpoint(source, entries, metadata, settings)


def parse_json(name: object, text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise CheckpointError(f"{name} is not valid JSON: {error}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{name} must hold a JSON object, but holds a {type(value).__name__}")
    return value


def some_of(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _source_in(folder: Path) -> Path:
    for pattern in ("*.safetensors.index.json", "*.safetensors"):
        # macOS leaves a hidden "._" twin of each file on other systems' disks.
        found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            raise CheckpointError(
                f"{folder} holds {some_of([path.name for path in found])}: pass one of them, "
                f"or, if they are shards, add their .safetensors.index.json"
            )
    raise FileNotFoundError(f"{folder} holds no .safetensors file")


def _shards_of(index: Path) -> dict[Path, set[str]]:
    weight_map = parse_json(index, index.read_bytes()).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensor names to file names")
    shards: dict[Path, set[str]] = {}
    for name, shard in weight_map.items():
        shards.setdefault(index.parent / shard, set()).add(name)
    if absent := sorted(str(shard) for shard in shards if not shard.is_file()):
        raise FileNotFoundError(f"{index.name} lists shards that are missing: {some_of(absent)}")
    return shards


def _open(path: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    try:
        # Mapped weights would change, or fault, when the file is overwritten.
        return safe_open(path, "pt", backend="pread")
    except SafetensorError as error:
        raise CheckpointError(
            f"{path} is truncated, or is not a safetensors file ({error})"
        ) from error
