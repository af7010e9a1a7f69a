"""Checks a call and times it, as stock serves it and as we do, eagerly or compiled."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

import torch_fp8_ascend as fp8
from benchmarks import timing

# The graph that times a call makes Inductor's own graphs needless.
COMPILE_MODES = {"default": None, "max-autotune": "max-autotune-no-cudagraphs", "ours": None}


class Outcome(NamedTuple):
    ours_us: float
    stock_us: float | None
    peak_memory: float | None


def eager(function: Callable[[Any], Any], inputs: Sequence[Any], check: Callable) -> Outcome:
    """`check` takes the side, and its result for the first input."""

    def watched(side: str) -> Callable[[Any], Any]:
        with fp8.record() as calls:
            function(inputs[0])
        if [call.path for call in calls] != ["triton"] * (side == "ours"):
            raise AssertionError(f"the {side} side ran {calls}")
        return function

    return _race(("stock", "ours"), watched, inputs, check)


def compiled(
    function: Callable[[Any], Any],
    inputs: Sequence[Any],
    check: Callable,
    then: Callable[[Any], Any] = lambda result: result,
) -> Outcome:
    """Stock's time is the better of its two modes. `then` follows each call, and is timed too."""

    def compile_for(side: str) -> Callable[[Any], Any]:
        torch.compiler.reset()
        optimised = torch.compile(function, dynamic=False, fullgraph=True, mode=COMPILE_MODES[side])
        return lambda value: then(optimised(value))

    return _race(list(COMPILE_MODES), compile_for, inputs, check)


def _race(
    sides: Sequence[str], prepare: Callable[[str], Any], inputs: Sequence[Any], check: Callable
) -> Outcome:
    graphs, peaks = {}, {}
    for side in sides:
        timing.serve(side)
        try:
            function = prepare(side)
            result = function(inputs[0])
        except RuntimeError as error:  # torch_npu refuses many calls
            if side == "ours":
                raise
            print(f"{side} refuses this case: {str(error)[:200]}", file=sys.stderr)
            continue
        check(side, result)
        peaks[side] = timing.peak_bytes(functools.partial(function, inputs[0]))
        graphs[side] = timing.capture(function, inputs)
    times = timing.microseconds(graphs, len(inputs))
    ours = times.pop("ours")
    if not times:
        return Outcome(ours, None, None)
    best = min(times, key=times.__getitem__)
    return Outcome(ours, times[best], peaks["ours"] / peaks[best])
