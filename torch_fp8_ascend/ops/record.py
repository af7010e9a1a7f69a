"""Tells a user which path each call took."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass

from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.scaling.describe import Gemm
from torch_fp8_ascend.targets.target import Target

_log = logging.getLogger("torch_fp8_ascend")


@dataclass(frozen=True)
class Record:
    op: str
    recipe: str
    path: str
    tile: str | None
    reason: str


# Not thread-local: autograd runs a backward pass on threads of its own.
_open: dict[int, list[Record]] = {}


@contextlib.contextmanager
def record() -> Iterator[list[Record]]:
    """Collect one entry for each eager call, and for each call as Inductor compiles it."""
    entries: list[Record] = []
    _open[id(entries)] = entries
    try:
        yield entries
    finally:
        del _open[id(entries)]


def note(op: object, recipe: str, path: str, reason: str, tile: object = None) -> None:
    _log.debug("%s, %s: %s, %s", op, recipe, path, reason)
    for entries in list(_open.values()):
        entries.append(Record(str(op), recipe, path, None if tile is None else str(tile), reason))


def note_gemm(op: object, gemm: Gemm, path: str, target: Target, config: GemmConfig) -> None:
    split = f", with K split {config.splits} ways to fill it" if config.splits > 1 else ""
    how = "" if config.multiply == "fp8" else f", {config.multiply}"
    note(op, gemm.recipe, path, f"cheapest tile for {target.name}{how}{split}", config.tile)
