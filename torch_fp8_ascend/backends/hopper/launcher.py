"""Replays a launch through Triton's C launcher, with none of the Python around it."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from torch_fp8_ascend.kernels.launch import Launch, Replay

_STREAM = 3  # its place among the launcher's arguments


def replay(launch: Launch, sources: Mapping[str, int]) -> Callable[..., None]:
    """The C launcher's arguments are private, and change from one release to the next."""
    import triton

    is_known = triton.__version__.startswith("3.6.") and launch.compiled is not None
    return (DirectReplay if is_known else _DescriptorReplay)(launch, sources)


def allocator(buffer: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor]:
    """Inductor's own, which allocates on the current device and skips the dispatcher."""
    guards: Any = torch._C._dynamo.guards
    layout = tuple(buffer.shape), buffer.stride(), buffer.dtype
    return lambda like: guards._empty_strided_cuda(*layout)


class _DescriptorReplay(Replay):
    def __init__(self, launch: Launch, sources: Mapping[str, int]) -> None:
        super().__init__(launch, sources)
        wrapped = (name for name, x in launch.tensors().items() if x is not launch.arguments[name])
        self._descriptors = {name: _on(launch.arguments[name], None) for name in wrapped}

    def arguments(self, tensors: list[torch.Tensor]) -> dict[str, Any]:
        arguments = super().arguments(tensors)
        return arguments | {name: _on(x, arguments[name]) for name, x in self._descriptors.items()}


def _on(descriptor: Any, base: object) -> Any:
    moved = copy.copy(descriptor)
    moved.base = base
    return moved


class DirectReplay(Replay):
    def __init__(self, launch: Launch, sources: Mapping[str, int]) -> None:
        compiled = launch.compiled
        launcher, layouts = compiled.run, list(compiled.metadata.tensordesc_meta or ())
        self.name, self._compiled, self._launch = compiled.name, compiled, launcher.launch
        if layouts:  # Triton then wraps it, to encode every descriptor anew
            self._launch = inspect.getclosurevars(self._launch).nonlocals["launcher"]
        values = [*launch.grid, None, compiled.function]
        values += launcher.launch_cooperative_grid, launcher.launch_pdl, None, None  # no scratch
        values += compiled.packed_metadata, None, None, None  # and no profiling hooks
        self._addresses: list[tuple[int, int, Any]] = []
        for name in launch.kernel.arg_names:
            given = launch.arguments[name]
            if name not in sources:
                values.append(given)
            elif isinstance(given, torch.Tensor):
                self._addresses.append((len(values), sources[name], None))
                values.append(None)
            else:
                self._addresses.append(
                    (len(values), sources[name], _encoder(given, layouts.pop(0)))
                )
                values += None, *given.shape, *given.strides
        self._values = values

    def __call__(self, tensors: list[torch.Tensor], addresses: list[int], device: int) -> None:
        values = self._values.copy()
        values[_STREAM] = torch._C._cuda_getCurrentRawStream(device)
        for place, source, encode in self._addresses:
            values[place] = encode(addresses[source]) if encode else addresses[source]
        self._launch(*values)


def _encoder(given: Any, layout: object) -> Callable[[int], object]:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    blank = _on(given, None)

    def encode(address: int) -> object:
        base = SimpleNamespace(data_ptr=lambda: address)
        return make_tensordesc_arg(_on(blank, base), layout)[0]

    return functools.partial(_encoded, encode)


@functools.lru_cache(maxsize=2**13)
def _encoded(encode: Callable[[int], object], address: int) -> object:
    """Weights stay where they are, and the allocator hands out the same blocks again."""
    return encode(address)
