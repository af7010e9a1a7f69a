"""Lets a plain eager call skip the dispatcher, which takes longer than a decode's kernels do."""

from typing import Any

import torch

from torch_fp8_ascend.ops import overrides

_PLAIN = frozenset((torch.Tensor, torch.nn.Parameter, str, type(None)))


def is_plain_eager(*args: Any) -> bool:
    """Whether no compiler, mode, transform or subclass could want to see the ops of this call.

    The first argument must be a tensor on an enabled device. The caller rules out a gradient.
    """
    return (
        not torch.compiler.is_compiling()
        and _PLAIN.issuperset(map(type, args))
        and type(args[0]) is torch.Tensor
        and overrides.is_installed(args[0].device.type)
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._is_torch_function_mode_enabled()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
    )
