"""Checks a call and times it: as its peers serve it, by default, and on our kernels alone."""

import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import torch_fp8_ascend as fp8
from benchmarks import timing, workers
from benchmarks.results import Result

Function = Callable[[Any], Any]
Check = Callable[[str, Any], None]  # takes a side, and its result for the first input
# The graph that times a call makes Inductor's own graphs needless.
COMPILE_MODES = {"max-autotune": "max-autotune-no-cudagraphs"}


@dataclass
class Race:
    inputs: Sequence[Any]
    check: Check
    graphs: dict[str, Any] = field(default_factory=dict)
    functions: list[Function] = field(default_factory=list)  # a graph keeps no tensor alive
    peaks: dict[str, int] = field(default_factory=dict)

    def enter(self, side: str, function: Function, inputs: Sequence[Any] = ()) -> list[Any]:
        """Gives the record of its first call. A peer with `inputs` of its own goes unchecked."""
        timing.serve(side)
        first = (inputs or self.inputs)[0]
        try:
            with fp8.record() as calls:
                result = function(first)
        except RuntimeError as error:  # torch_npu refuses many calls, and so does cuBLAS
            if side in timing.OURS or isinstance(error, torch.OutOfMemoryError):
                raise
            print(f"{side} refuses this case: {str(error)[:200]}", file=sys.stderr)
            return []
        if not inputs:
            self.check(side, result)
        if calls and side not in timing.OURS:
            raise AssertionError(f"the {side} side ran {calls}")
        del result
        self.functions.append(function)
        self.peaks[side] = timing.peak_bytes(functools.partial(function, first))
        self.graphs[side] = timing.capture(function, inputs or self.inputs)
        return calls

    def enter_eager(self, function: Function) -> None:
        """Where the default is our kernel, the two sides are one, and are timed once."""
        paths = {call.path for call in self.enter("default", function)}
        if "vendor" in paths:
            paths = {call.path for call in self.enter("alone", function)}
        if paths != {"triton"}:
            raise AssertionError(f"our side ran on {paths}")

    def enter_compiled(self, side: str, function: Any, then: Function = lambda x: x) -> list[Any]:
        """`then` follows each call, and is timed too."""
        workers.forget_compiled_code()
        mode: Any = COMPILE_MODES.get(side)
        optimised = torch.compile(function, dynamic=False, fullgraph=True, mode=mode)
        return self.enter(side, lambda value: then(optimised(value)))

    def enter_ours_compiled(self, function: Any, then: Function = lambda x: x) -> None:
        if any(call.path == "vendor" for call in self.enter_compiled("default", function, then)):
            self.enter_compiled("alone", function, then)

    @functools.cached_property
    def times(self) -> Mapping[str, float]:
        return timing.microseconds(self.graphs, len(self.inputs))

    def result(
        self, work: str, peer: str, case: str, m: int, flops: int = 0, least_bytes: int = 0
    ) -> Result:
        times, default = self.times, self.times["default"]
        return Result(
            *(work, peer, case, m, times.get(peer), default, times.get("alone", default)),
            bf16_us=None if peer == "bf16" else times.get("bf16"),
            tflops=1e-6 * flops / default or None,
            bandwidth_share=timing.bandwidth_share(least_bytes, default) if least_bytes else None,
            peak_memory=self.peaks["default"] / self.peaks[peer] if self.peaks.get(peer) else None,
        )

    def gemm_result(self, work: str, peer: str, case: str, m: int, n: int, k: int) -> Result:
        return self.result(work, peer, case, m, 2 * m * n * k, m * k + n * k + 2 * m * n)
