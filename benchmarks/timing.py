"""Times rival implementations in one run, on CUDA or an NPU."""

import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton

ROUNDS = 9
# More than the L2 of an H100 (50 MB) or an Ascend 950 (128 MB), so that weights come from memory.
ROTATED_BYTES = 320e6


def accelerator() -> torch.device:
    device = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        sys.exit("The benchmarks need an NPU or a GPU.")
    return device


def describe_machine() -> str:
    name = torch.get_device_module(accelerator()).get_device_name()
    return f"{name}, torch {torch.__version__}, Triton {triton.__version__}"


def copies_to_rotate(size_bytes: int) -> int:
    return max(3, min(64, round(ROTATED_BYTES / size_bytes)))


def capture(function: Callable[[Any], object], inputs: Sequence[Any]) -> Any:
    """A graph that calls `function` on each input in turn."""
    device = accelerator()
    backend = torch.get_device_module(device)
    function(inputs[0])  # compiles
    graph = backend.NPUGraph() if device.type == "npu" else backend.CUDAGraph()
    backend.synchronize()
    with backend.stream(backend.Stream()):
        graph.capture_begin()
        for value in inputs:
            function(value)
        graph.capture_end()
    return graph


def microseconds(graphs: Mapping[str, Any], calls: int) -> dict[str, float]:
    """The median time of one call. The sides take turns, as clocks drift by up to a tenth."""
    backend = torch.get_device_module(accelerator())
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
