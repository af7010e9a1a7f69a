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
    get = os.environ.get
    return _parsed(
        get("TORCH_FP8_ASCEND_BACKEND"),
        get("TORCH_FP8_ASCEND_FORCE"),
        get("TORCH_FP8_ASCEND_STRICT"),
    )


@functools.cache
def _parsed(backend: str | None, force: str | None, strict: str | None) -> Settings:
    for name, value, accepted in (("BACKEND", backend, _BACKENDS), ("FORCE", force, FORCED[1:])):
        if value and value not in accepted:
            raise ScaledMMError(
                f"TORCH_FP8_ASCEND_{name} must be {one_of(accepted)}, but got {value!r}"
            )
    return Settings(backend or "auto", force or "", strict == "1")
