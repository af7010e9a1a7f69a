"""Tells a user which path each call took."""

import contextlib
import logging
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from torch_fp8_ascend.runtime.paths import Path
from torch_fp8_ascend.runtime.verdicts import CHECK_THREAD
from torch_fp8_ascend.scaling.describe import Gemm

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


def is_on() -> bool:
    return bool(_open) or _log.isEnabledFor(logging.DEBUG)


def note(op: object, recipe: str, path: str, reason: str, tile: object = None) -> None:
    _log.debug("%s, %s: %s, %s", op, recipe, path, reason)
    if threading.current_thread().name.startswith(CHECK_THREAD):
        return  # a self-check's own calls are not the user's
    for entries in list(_open.values()):
        entries.append(Record(str(op), recipe, path, None if tile is None else str(tile), reason))


def note_path(op: object, work: Gemm | str, path: Path, kind: str | None = None) -> None:
    """`work` is a GEMM, or a recipe's name."""
    if is_on():
        recipe = work if isinstance(work, str) else work.recipe
        note(op, recipe, kind or path.kind, path.reason, getattr(path.config, "tile", path.config))
