"""One launch of a kernel, which can be repeated on other tensors that lie as these do."""

from collections.abc import Mapping
from typing import Any

import torch


class Launch:
    def __init__(self, kernel: Any, grid: tuple[int, int, int], **arguments: Any) -> None:
        self.kernel, self.grid, self.arguments = kernel, grid, arguments
        self.compiled: Any = None

    def run(self) -> None:
        self.compiled = self.kernel[self.grid](**self.arguments)

    def tensors(self) -> dict[str, torch.Tensor]:
        found = {name: getattr(value, "base", value) for name, value in self.arguments.items()}
        return {name: x for name, x in found.items() if isinstance(x, torch.Tensor)}


class Repeat:
    """A launch that has run, with none of its tensors kept alive."""

    def __init__(self, launch: Launch, sources: Mapping[str, int], direct: bool) -> None:
        """`sources` gives each tensor argument's place in the list that a call will pass.

        `direct` skips Triton's dispatch. That is for CUDA: an NPU's launches stay with
        Triton-Ascend, which puts them in torch_npu's task queue.
        """
        self._kernel, self._grid = launch.kernel, launch.grid
        self._compiled = launch.compiled if direct else None
        tensors, arguments = launch.tensors(), dict(launch.arguments)
        self._slots: list[tuple[Any, int, torch.dtype, Any]] = []
        names = self._kernel.arg_names if direct else None
        for name, source in sources.items():
            given, arguments[name] = arguments[name], None
            descriptor = None
            if given is not tensors[name]:
                descriptor = type(given), vars(given) | {"base": None}
            place = names.index(name) if names else name
            self._slots.append((place, source, tensors[name].dtype, descriptor))
        self._values: Any = [arguments[name] for name in names] if names else arguments

    def __call__(self, tensors: list[Any]) -> None:
        values = self._values.copy()
        for place, source, dtype, descriptor in self._slots:
            value = tensors[source]
            if self._compiled is None and value.dtype != dtype:
                value = value.view(dtype)
            if descriptor:  # its fields were checked the first time
                base, value = value, object.__new__(descriptor[0])
                value.__dict__.update(descriptor[1], base=base)
            values[place] = value
        if self._compiled is None:
            self._kernel[self._grid](**values)
        else:
            self._compiled[self._grid](*values)
