"""The environment variables that steer a call to a path."""

import functools
import os
from typing import NamedTuple

from torch_fp8_ascend.scaling.errors import ScaledMMError, one_of

_BACKENDS = ("auto", "triton", "vendor")
FORCED = ("", "widened", "bytes", "torch")


class Settings(NamedTuple):
    backend: str
    force: str  # the path to start from
    strict: bool


def settings() -> Settings:
    # Every call reads these, and `os.environ.get` raises and catches for each that is unset.
    get = os.environ._data.get  # type: ignore[attr-defined]
    return _parsed(
        get(b"TORCH_FP8_ASCEND_BACKEND", b""),
        get(b"TORCH_FP8_ASCEND_FORCE", b""),
        get(b"TORCH_FP8_ASCEND_STRICT", b""),
    )


@functools.cache
def _parsed(*values: bytes) -> Settings:
    backend, force, strict = map(os.fsdecode, values)
    for name, value, accepted in (("BACKEND", backend, _BACKENDS), ("FORCE", force, FORCED[1:])):
        if value and value not in accepted:
            raise ScaledMMError(
                f"TORCH_FP8_ASCEND_{name} must be {one_of(accepted)}, but got {value!r}"
            )
    return Settings(backend or "auto", force, strict == "1")
