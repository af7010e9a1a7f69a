"""One launch of a kernel, which can be replayed on other tensors of the same layout."""

from collections.abc import Mapping
from typing import Any

import torch

Grid = tuple[int, int, int]


class Launch:
    def __init__(self, kernel: Any, grid: Grid, scratch: Any = (), **arguments: Any) -> None:
        """`scratch` lists the tensors that it writes for a later launch alone to read."""
        self.kernel, self.grid, self.scratch, self.arguments = kernel, grid, scratch, arguments
        self.compiled: Any = None

    def run(self, options: Mapping[str, object]) -> None:
        """`options` are the chip's, for its compiler."""
        self.arguments = {**options, **self.arguments}
        self.compiled = self.kernel[self.grid](**self.arguments)

    def tensors(self) -> dict[str, torch.Tensor]:
        """An argument may also wrap a tensor, as its `base`."""
        found = {name: getattr(value, "base", value) for name, value in self.arguments.items()}
        return {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}


class Replay:
    """A launch that has run, with none of its tensors kept alive.

    It goes through Triton's dispatch, which on an NPU keeps it in torch_npu's task queue.
    """

    def __init__(self, launch: Launch, sources: Mapping[str, int]) -> None:
        """`sources` gives each tensor argument's place in the list that a call will pass."""
        self._kernel, self._grid = launch.kernel, launch.grid
        self._arguments = launch.arguments | dict.fromkeys(sources)
        self._slots = [(name, sources[name], x.dtype) for name, x in launch.tensors().items()]

    def __call__(self, tensors: list[torch.Tensor], addresses: list[int], device: int) -> None:
        self._kernel[self._grid](**self.arguments(tensors))

    def arguments(self, tensors: list[torch.Tensor]) -> dict[str, Any]:
        arguments = self._arguments.copy()
        for name, source, dtype in self._slots:
            tensor = tensors[source]
            arguments[name] = tensor if tensor.dtype == dtype else tensor.view(dtype)
        return arguments
