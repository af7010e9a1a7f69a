"""Lets transformers, torchao and vLLM use our kernels."""

import importlib
import importlib.util

from torch_fp8_ascend.integrations import vllm
from torch_fp8_ascend.runtime.environment import tried_versions
from torch_fp8_ascend.scaling.errors import one_of

_LIBRARIES = ("transformers", "torchao")
tried_versions.update(vllm.TRIED)


def integrate(name: str) -> None:
    """Make "transformers" or "torchao" use our kernels on every device that is enabled.

    It lasts for the process, and may be called again. On other devices the library is unchanged.
    """
    if name not in _LIBRARIES:
        raise ValueError(f"name must be {one_of(map(repr, _LIBRARIES))}, but got {name!r}")
    if importlib.util.find_spec(name) is None:
        raise ModuleNotFoundError(f"{name} is not installed: pip install {name}", name=name)
    importlib.import_module(f"{__name__}.{name}").install()
