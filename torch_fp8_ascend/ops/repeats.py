"""Repeats a call's launches for later calls that differ only in their data."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from torch_fp8_ascend.kernels import direct_launch
from torch_fp8_ascend.kernels.launch import Launch, Repeat
from torch_fp8_ascend.ops import record
from torch_fp8_ascend.ops.layouts import on_device_of
from torch_fp8_ascend.ops.npu_format import is_plain
from torch_fp8_ascend.targets.environment import is_interpreted
from torch_fp8_ascend.targets.paths import Path
from torch_fp8_ascend.targets.plan import DESCRIPTOR_ALIGNMENT
from torch_fp8_ascend.targets.settings import settings
from torch_fp8_ascend.targets.target import Target

MOST_KNOWN = 2**13


class Known(NamedTuple):
    """What the first call with a signature did."""

    work: Any  # its Gemm, or a recipe's name
    path: Path[Any]
    launches: Sequence[Callable[..., None]]  # none, if later calls must take the long way too
    buffers: Sequence[tuple[torch.Size, torch.dtype]]  # its results, then any scratch
    results: int


known: dict[Hashable, Known] = {}


class Signature:
    """All of an op's arguments that its checks, its plan and Triton's choice of binary depend on.

    This is most of a repeated call's host time, so it reads the raw arguments, once.
    """

    __slots__ = ("_addresses", "_key", "_op", "_tensors", "known")

    def __init__(self, op: object, target: Target, args: Sequence[Any]) -> None:
        key: list[Any] = [op, target, settings()]
        tensors = []
        for arg in args:
            if isinstance(arg, torch.Tensor):
                tensors.append(arg)
                arg = torch.Tensor
            elif type(arg) is list:
                if arg and isinstance(arg[0], torch.Tensor):
                    tensors += arg
                    arg = len(arg)
                else:
                    arg = tuple(arg)
            key.append(arg)
        addresses = []
        for x in tensors:
            addresses.append(address := x.data_ptr())
            # This call may pass one tensor twice, and the next not.
            first_use, alignment = addresses.index(address), address % DESCRIPTOR_ALIGNMENT
            key += x.dtype, x.shape, x.stride(), x.device, first_use, alignment
        if not tensors[0].is_cuda:
            key += map(is_plain, tensors)
        self._op, self._tensors, self._addresses, self._key = op, tensors, addresses, tuple(key)
        self.known = known.get(self._key)

    def repeat(self) -> list[torch.Tensor] | None:
        """The op's results, if this call can repeat an earlier one's launches."""
        seen, tensors, addresses = self.known, self._tensors, self._addresses
        if not (seen and seen.launches):
            return None
        record.note_path(self._op, seen.work, seen.path)
        first, given = tensors[0], len(tensors)
        for shape, dtype in seen.buffers:
            tensors.append(buffer := first.new_empty(shape, dtype=dtype))
            addresses.append(buffer.data_ptr())
        with on_device_of(first):
            for launch in seen.launches:
                launch(tensors, addresses, first.get_device())
        return tensors[given : given + seen.results]

    def remember(
        self,
        work: object,
        path: Path[Any],
        results: Sequence[torch.Tensor],
        launches: Sequence[Launch],
    ) -> None:
        if self.known:
            return
        buffers = [*results, *(x for launch in launches for x in launch.scratch)]
        places = [*self._tensors, *buffers]
        sources = [_sources(launch, places) for launch in launches]
        is_direct = places[0].is_cuda and not is_interpreted() and direct_launch.is_supported()
        kind: Any = direct_launch.DirectRepeat if is_direct else Repeat
        repeats = [] if None in sources else list(map(kind, launches, filter(None, sources)))
        if len(known) >= MOST_KNOWN:
            known.clear()
        layouts = [(buffer.shape, buffer.dtype) for buffer in buffers]
        known[self._key] = Known(work, path, repeats, layouts, len(results))


def _sources(launch: Launch, places: Sequence[torch.Tensor]) -> dict[str, int] | None:
    """None if the kernel was given a copy, which each call must then make anew."""
    by_address = {(x.data_ptr(), x.itemsize): i for i, x in enumerate(places) if x.numel()}
    try:
        return {name: by_address[x.data_ptr(), x.itemsize] for name, x in launch.tensors().items()}
    except KeyError:
        return None
