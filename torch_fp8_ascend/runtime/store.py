"""A versioned JSON table in the user's cache folder, which many processes may share."""

import fcntl
import hashlib
import json
import os
import warnings
from collections.abc import Mapping
from pathlib import Path

VERSION = 1

_has_warned = False


class Store:
    """Maps strings to strings. If its file cannot be read or written, it lives on in memory."""

    def __init__(self, kind: str, scope: Mapping[str, object]) -> None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
        digest = hashlib.sha256(json.dumps(scope, sort_keys=True).encode()).hexdigest()[:16]
        self.path = folder / "torch_fp8_ascend" / f"{kind}-v{VERSION}-{digest}.json"
        self._scope = scope
        self.entries = self._read()

    def add(self, entries: Mapping[str, str], replace: bool = True) -> bool:
        """Merges with what other processes have written. Gives whether the file now has it."""
        self.entries.update(entries)
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                saved = self._read()
                self.entries |= saved | dict(entries) if replace else saved
                document = {"version": VERSION, "scope": self._scope, "entries": self.entries}
                draft = self.path.with_suffix(".draft")
                draft.write_text(json.dumps(document, indent=1, sort_keys=True))
                draft.replace(self.path)
        except OSError as error:
            _warn_once(f"cannot write {self.path}, so nothing is saved for later runs: {error}")
            return False
        return True

    def _read(self) -> dict[str, str]:
        try:
            match json.loads(self.path.read_bytes()):
                case {"version": version, "entries": dict(entries)} if version == VERSION:
                    if all(isinstance(value, str) for value in entries.values()):
                        return entries
            problem = f"it is not a version {VERSION} cache"
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            problem = str(error)
        _warn_once(f"ignoring {self.path}: {problem}")
        return {}


def _warn_once(message: str) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        warnings.warn(f"torch_fp8_ascend: {message}", stacklevel=2)
