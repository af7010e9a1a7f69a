"""Finds a checkpoint's safetensors files, and reads them one tensor at a time."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from torch_fp8_ascend.scaling.formats import as_bytes

FP8_CODES = ("F8_E4M3", "F8_E5M2")
FLOAT_CODES = ("F64", "F32", "F16", "BF16", *FP8_CODES)
_CODES = {
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
}


class CheckpointError(RuntimeError, ValueError):
    """`load_state_dict` raises the first of these for a bad checkpoint, and readers the second."""


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor that has not been read yet."""

    name: str
    dtype: str  # safetensors' code, such as "F8_E4M3"
    shape: tuple[int, ...]
    path: Path
    source: Any  # indexing it reads the tensor, or a part

    def read(self, index: Any = ...) -> torch.Tensor:
        from safetensors import SafetensorError

        try:
            return self.source[index]
        except SafetensorError as error:
            raise CheckpointError(f"cannot read {self.name} from {self.path}: {error}") from error

    def part(self, index: int) -> "Entry":
        """One matrix of a stack."""
        return replace(self, shape=self.shape[1:], source=Lazy(lambda: self.read(index)))

    def transposed(self) -> "Entry":
        if len(self.shape) != 2:
            return self
        return replace(self, shape=self.shape[::-1], source=Lazy(lambda: self.read().t()))


@dataclass(frozen=True)
class Lazy:
    compute: Callable[[], torch.Tensor]

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.compute()[index]


@dataclass(frozen=True)
class _InFile:
    file: Any
    name: str

    def __getitem__(self, index: Any) -> torch.Tensor:
        if index is ...:
            return self.file.get_tensor(self.name)
        return self.file.get_slice(self.name)[index]


@dataclass(frozen=True)
class _OnDevice:
    tensor: torch.Tensor

    def __getitem__(self, index: Any) -> torch.Tensor:
        return as_bytes(self.tensor)[index].cpu().view(self.tensor.dtype)


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    entries: dict[str, Entry]
    metadata: dict[str, str]

    def beside(self, name: str) -> dict[str, Any]:
        """The JSON file of that name in its folder. Empty if there is none."""
        path = self.path.with_name(name)
        return parse_json(path, path.read_bytes()) if path.exists() else {}


def open_checkpoint(path: Path, open_files: contextlib.ExitStack) -> Checkpoint:
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    source = _source_in(path) if path.is_dir() else path
    shards = shards_of(source) if source.suffix == ".json" else {source: set()}
    if absent := sorted(str(shard) for shard in shards if not shard.is_file()):
        raise FileNotFoundError(f"{source.name} lists shards that are missing: {some_of(absent)}")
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
            header = part.get_dtype(), tuple(part.get_shape())
            entries[name] = Entry(name, *header, shard, _InFile(file, name))
    return Checkpoint(source, entries, metadata)


def in_memory(name: str, tensor: torch.Tensor) -> Entry:
    """A layer's weight or scale, which is read from its device as bytes."""
    source = _OnDevice(tensor.detach())
    return Entry(name, _CODES[tensor.dtype], tuple(tensor.shape), Path(), source)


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


def shards_of(index: Path) -> dict[Path, set[str]]:
    """The tensors that an index lists for each file."""
    weight_map = parse_json(index, index.read_bytes()).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(x, str) for x in weight_map.values()):
        raise CheckpointError(f"{index} has no weight_map from tensor names to file names")
    shards: dict[Path, set[str]] = {}
    for name, shard in weight_map.items():
        shards.setdefault(index.parent / shard, set()).add(name)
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
