"""Runs launches, and replays them for later calls that differ only in their data."""

from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from torch_fp8_ascend.backends.ascend.nz import is_plain
from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.kernels.launch import Launch
from torch_fp8_ascend.runtime import record
from torch_fp8_ascend.runtime.paths import Path
from torch_fp8_ascend.runtime.settings import settings
from torch_fp8_ascend.scaling.sizes import ALIGNMENT

_MOST_ENTRIES = 2**13


class Entry(NamedTuple):
    """What the first call with a signature did."""

    work: Any  # its Gemm, or a recipe's name
    path: Path
    replays: Sequence[Callable[..., None]]  # none, if later calls must take the long way too
    allocators: Sequence[Callable[[torch.Tensor], torch.Tensor]]  # of results, then any scratch
    results: int


entries: dict[Hashable, Entry] = {}
# While `as_one_call` watches: the results and the launches of each op so far.
_steps: ContextVar[list[Any] | None] = ContextVar("steps", default=None)


def launch_all(target: Target, config: Any, device: torch.device, launches: list[Launch]) -> None:
    """Triton launches on the current device, whichever one its arguments are on."""
    with torch.accelerator.device_index(device.index):
        for launch in launches:
            launch.run(target.options(config))


class Signature:
    """All of an op's arguments that its checks, its plan and Triton's choice of binary depend on.

    This is most of a cached call's host time, so it reads the raw arguments, once.
    """

    __slots__ = ("_addresses", "_key", "_tensors", "entry")

    def __init__(self, op: object, target: Target, args: Sequence[Any]) -> None:
        key: list[Any] = [op, target, settings()]
        tensors = []
        for arg in args:
            if type(arg) is list:
                if arg and isinstance(arg[0], torch.Tensor):
                    tensors += arg
                    arg = len(arg)
                else:
                    arg = tuple(arg)
            elif type(arg) not in _PLAIN_TYPES and isinstance(arg, torch.Tensor):
                tensors.append(arg)
                arg = torch.Tensor
            key.append(arg)
        addresses = []
        for x in tensors:
            addresses.append(address := x.data_ptr())
            key += x.dtype, x.shape, x.stride(), x.get_device(), address % ALIGNMENT
        if len(set(addresses)) < len(addresses):  # the next call may not pass one tensor twice
            key += map(addresses.index, addresses)
        if not tensors[0].is_cuda:
            key += map(is_plain, tensors)
        self._tensors, self._addresses, self._key = tensors, addresses, tuple(key)
        self.entry = entries.get(self._key)

    def replay(self) -> list[torch.Tensor] | None:
        """The op's results, if this call can replay an earlier one's launches."""
        entry, tensors, addresses = self.entry, self._tensors, self._addresses
        if not (entry and entry.replays) or _steps.get() is not None:
            return None
        first, given = tensors[0], len(tensors)
        device = first.get_device()
        if device >= 0 and device != torch._C._accelerator_getDeviceIndex():
            with torch.accelerator.device_index(device):
                return self.replay()
        record.note_path(self._key[0], entry.work, entry.path)
        for allocate in entry.allocators:
            tensors.append(buffer := allocate(first))
            addresses.append(buffer.data_ptr())
        for replay in entry.replays:
            replay(tensors, addresses, device)
        return tensors[given : given + entry.results]

    def remember(
        self,
        work: object,
        path: Path,
        results: Sequence[torch.Tensor],
        launches: Sequence[Launch],
        scratch: Sequence[torch.Tensor] = (),
    ) -> None:
        if (steps := _steps.get()) is not None:
            steps.append((results, launches))
        if self.entry:
            return
        buffers = [*results, *scratch, *(x for launch in launches for x in launch.scratch)]
        sources = [_sources(launch, [*self._tensors, *buffers]) for launch in launches]
        replays = [] if None in sources else list(map(self._key[1].replay, launches, sources))
        if len(entries) >= _MOST_ENTRIES:
            entries.clear()
        allocators = list(map(self._key[1].allocator, buffers))
        entries[self._key] = Entry(work, path, replays, allocators, len(results))


def as_one_call(target: Target, function: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    """For a function that calls several of our ops, and changes no tensor in place.

    What any other op computes is a copy, so a function that needs one is never replayed.
    """
    if record.is_on():  # each op must note its own path
        return function(*args)
    signature = Signature(function, target, args)
    if results := signature.replay():
        return results[0]
    if signature.entry:
        return function(*args)
    undo = _steps.set(steps := list[Any]())
    try:
        result = function(*args)
    finally:
        _steps.reset(undo)
    is_whole = (
        steps and all(x for _, x in steps) and steps[-1][0][0].data_ptr() == result.data_ptr()
    )
    launches = [launch for _, launches in steps for launch in launches] if is_whole else []
    scratch = [x for results, _ in steps[:-1] for x in results]
    signature.remember("", Path("triton"), [result], launches, scratch)
    return result


# torch.Tensor's metaclass makes `isinstance` slow to say no.
_PLAIN_TYPES = frozenset((type(None), bool, str, torch.dtype))


def _sources(launch: Launch, places: Sequence[torch.Tensor]) -> dict[str, int] | None:
    """None if the kernel was given a copy, which each call must then make anew."""
    by_address = {(x.data_ptr(), x.itemsize): i for i, x in enumerate(places) if x.numel()}
    try:
        return {name: by_address[x.data_ptr(), x.itemsize] for name, x in launch.tensors().items()}
    except KeyError:
        return None
