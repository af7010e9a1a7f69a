"""The environment variables that steer a call to a path."""

import functools
import os
from typing import NamedTuple

from torch_fp8_ascend.scaling.errors import ScaledMMError, one_of

_BACKENDS = ("auto", "triton", "vendor")
FORCED = ("", "widened", "bytes", "torch")
# Every call reads it. `os.environ.get` takes a microsecond to find that a name is not set.
_environment = os.environ._data  # type: ignore[attr-defined]


class Settings(NamedTuple):
    backend: str
    force: str  # the path to start from
    strict: bool


def settings() -> Settings:
    get = _environment.get
    return _parsed(
        get(b"TORCH_FP8_ASCEND_BACKEND"),
        get(b"TORCH_FP8_ASCEND_FORCE"),
        get(b"TORCH_FP8_ASCEND_STRICT"),
    )


@functools.cache
def _parsed(*values: bytes | None) -> Settings:
    backend, force, strict = (os.fsdecode(x or b"") for x in values)
    for name, value, accepted in (("BACKEND", backend, _BACKENDS), ("FORCE", force, FORCED[1:])):
        if value and value not in accepted:
            raise ScaledMMError(
                f"TORCH_FP8_ASCEND_{name} must be {one_of(accepted)}, but got {value!r}"
            )
    return Settings(backend or "auto", force or "", strict == "1")
