"""Lets Inductor's Triton backend run on the CPU under Triton's interpreter."""

import contextlib
import warnings
from collections.abc import Iterator
from unittest import mock

from torch._inductor import config


@contextlib.contextmanager
def interpreted_inductor() -> Iterator[None]:
    """Within this, `torch.compile` of CPU tensors generates Triton and uses our templates."""
    with (
        config.patch(cpu_backend="triton"),
        # The real hash comes from a driver, and the interpreter has none.
        mock.patch("torch.utils._triton.triton_hash_with_backend", return_value="interpreter"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Could not find an active CPU backend")
        yield
