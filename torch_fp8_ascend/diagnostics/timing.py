"""Times rival implementations in one run, on any accelerator, leaving host time out."""

import functools
import statistics
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_fp8_ascend.backends.interpreter import is_interpreted

ROUNDS = 9
# More than the L2 of any chip here (an Ascend 950 has 128 MB), so that weights come from memory.
ROTATED_BYTES = 320e6


def copies_to_rotate(size_bytes: int) -> int:
    return max(3, min(64, round(ROTATED_BYTES / size_bytes)))


def capture(
    device: torch.device, function: Callable[[Any], object], inputs: Sequence[Any], pool: Any = None
) -> Any:
    """A graph that calls `function` on each input in turn. It may reuse another graph's `pool`."""
    backend = torch.get_device_module(device)
    function(inputs[0])  # compiles
    graph = backend.NPUGraph() if device.type == "npu" else backend.CUDAGraph()
    backend.synchronize()
    if pool is None:
        backend.empty_cache()  # during a capture, the memory of earlier graphs cannot be freed
    with backend.stream(_side_stream(device)):
        graph.capture_begin(pool)
        for value in inputs:
            function(value)
        graph.capture_end()
    return graph


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """A pool's blocks serve only the stream that first used them."""
    return torch.get_device_module(device).Stream(device)


def microseconds(device: torch.device, graphs: Mapping[str, Any], calls: int) -> dict[str, float]:
    """The median time of one call. The sides take turns, as clocks drift by up to a tenth."""
    backend = torch.get_device_module(device)
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(ROUNDS):
        for name, graph in graphs.items():
            start, end = (backend.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the device busy while the timed replay is queued
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1e3 / calls)
    return {name: statistics.median(samples) for name, samples in times.items()}


def race(
    device: torch.device, rivals: Mapping[str, Callable[[Any], object]], inputs: Sequence[Any]
) -> dict[str, float]:
    """Microseconds for one call of each. An interpreter has no graphs, so there it is host time."""
    if is_interpreted():
        calls = {name: functools.partial(rival, inputs[0]) for name, rival in rivals.items()}
        return {name: 1e6 * timeit.timeit(call, number=1) for name, call in calls.items()}
    graphs = {name: capture(device, rival, inputs) for name, rival in rivals.items()}
    return microseconds(device, graphs, len(inputs))
