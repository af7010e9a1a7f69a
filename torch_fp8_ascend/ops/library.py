"""Defines ops in the `fp8_ascend` namespace."""

from collections.abc import Callable
from typing import Any

import torch

# torch.library.custom_op would import Dynamo at the first call.
LIBRARY = torch.library.Library("fp8_ascend", "FRAGMENT")


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """An op with one kernel for every device. Its results never require a gradient."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    for key in ("PrivateUse1", "CUDA", "CPU"):
        LIBRARY.impl(name, kernel, key)
    torch.library.register_fake(f"fp8_ascend::{name}", fake, lib=LIBRARY)
    op = getattr(torch.ops.fp8_ascend, name).default

    def without_gradient(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd(), torch.no_grad():
            return op(*args)

    LIBRARY.impl(name, without_gradient, "Autograd")
