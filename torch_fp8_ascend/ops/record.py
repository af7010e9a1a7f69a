"""Tells a user which path each call took."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass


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
    for entries in list(_open.values()):
        entries.append(Record(str(op), recipe, path, None if tile is None else str(tile), reason))
