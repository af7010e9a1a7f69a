"""One launch of a kernel, which can be repeated on other tensors that lie as these do."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from torch_fp8_ascend.kernels.config import Overlap

Grid = tuple[int, int, int]


# Some builds of Triton-Ascend default to one stage on a 950, which turns double buffering off.
_STAGES = 2


def overlap_arguments(overlap: Overlap) -> dict[str, object]:
    """Triton-Ascend refuses an option that it does not know, even a false one."""
    return {"OVERLAP": overlap} | ({"launch_pdl": True} if overlap else {})


class Launch:
    def __init__(self, kernel: Any, grid: Grid, scratch: Any = (), **arguments: Any) -> None:
        """`scratch` lists the tensors that it writes for a later launch alone to read."""
        self.kernel, self.grid, self.scratch = kernel, grid, scratch
        self.arguments: dict[str, Any] = {"num_stages": _STAGES} | arguments
        self.compiled: Any = None

    def run(self) -> None:
        self.compiled = self.kernel[self.grid](**self.arguments)

    def tensors(self) -> dict[str, torch.Tensor]:
        found = {name: getattr(value, "base", value) for name, value in self.arguments.items()}
        return {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}


class Repeat:
    """A launch that has run, with none of its tensors kept alive.

    It goes through Triton's dispatch, which on an NPU keeps it in torch_npu's task queue.
    """

    def __init__(self, launch: Launch, sources: Mapping[str, int]) -> None:
        """`sources` gives each tensor argument's place in the list that a call will pass."""
        self._kernel, self._grid = launch.kernel, launch.grid
        self._arguments = launch.arguments | dict.fromkeys(sources)
        self._slots = []
        for name, tensor in launch.tensors().items():
            given, descriptor = launch.arguments[name], None
            if given is not tensor:
                descriptor = copy.copy(given)
                descriptor.base = None
            self._slots.append((name, sources[name], tensor.dtype, descriptor))

    def __call__(self, tensors: list[torch.Tensor], addresses: list[int], device: int) -> None:
        arguments = self._arguments.copy()
        for name, source, dtype, descriptor in self._slots:
            tensor = tensors[source]
            tensor = tensor if tensor.dtype == dtype else tensor.view(dtype)
            arguments[name] = replace(descriptor, base=tensor) if descriptor else tensor
        self._kernel[self._grid](**arguments)
