"""A test that starts a process on a simulated NPU skips: that simulator is not in this tree."""

from collections.abc import Callable
from typing import NoReturn

import pytest


def __getattr__(name: str) -> Callable[..., NoReturn]:
    if name.startswith("_"):
        raise AttributeError(name)
    return lambda *args, **kwargs: pytest.skip("needs a simulated NPU")
