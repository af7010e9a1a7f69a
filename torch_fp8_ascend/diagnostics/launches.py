"""Lists the kernels that a compiled function launches."""

import re
from collections.abc import Callable
from typing import Any

import torch

# A generated kernel, a library routine, or an aten op left to the device's own kernel.
_LAUNCH = re.compile(
    r"^ +(?:\w+ = )?(?:(\w+)\.run|extern_kernels\.(\w+)"
    r"|torch\.ops\.(?!fp8_ascend\.(?:plain_format|reinterpret)\.)([\w.]+))\(",
    re.MULTILINE,
)


def compile_and_list_launches(function: Callable[..., Any], *args: Any) -> tuple[Any, list[str]]:
    """Compile `function` afresh and run it. Gives its result, and its launches in order."""
    from torch._inductor.utils import run_and_get_code  # takes seconds

    result, modules = run_and_get_code(torch.compile(function, fullgraph=True), *args)
    return result, ["".join(names) for module in modules for names in _LAUNCH.findall(module)]
