"""Checks that make the same few calls many times: from threads, for leaks, and for their bits."""

import contextlib
import functools
import gc
import itertools
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from torch_fp8_ascend.backends.interpreter import is_interpreted
from torch_fp8_ascend.diagnostics.stress.common import (
    Counts,
    Part,
    Run,
    Variant,
    draw,
    on_our_kernels,
)
from torch_fp8_ascend.testing.buffers import GUARD, Style, storage_of
from torch_fp8_ascend.testing.case import Case, Results
from torch_fp8_ascend.testing.conversions import Conversions
from torch_fp8_ascend.testing.formats import FP32, WrongResult
from torch_fp8_ascend.testing.gemms import Gemms

_THREADS = 4
_WINDOWS = 4
_LONG_K, _BLOCKS = 8208, ("1x128", "128x128")
# fp32 outputs, so that no rounding hides a sum taken in another order.
_VARIANTS: tuple[Variant, ...] = (
    Gemms(37, 80, 272, out=FP32, bias=FP32),
    Gemms(5, 48, _LONG_K, out=FP32),  # split-K
    Gemms(40, 48, 144, form="m", out=FP32),
    Conversions("quantize", "tensorwise", 70, 200),
    Gemms(21, 43, 75, form="out", v2=True, style_rest=Style(gaps="odd")),
    Gemms(24, 80, 272, form="layer", out=FP32),  # one kernel feeds the next
)
_MORE_VARIANTS: tuple[Variant, ...] = (
    Gemms(16, 256, _LONG_K, _BLOCKS, out=FP32),
    Gemms(100, 128, _LONG_K, out=FP32, fast=True),
    Gemms(1500, 1552, 272, out=FP32),
    Gemms(700, 784, 400, _BLOCKS, out=FP32),
    Gemms(600, 272, 2064, form="layer", out=FP32),
    Gemms(70, 80, 1040, form="k", out=FP32),
    Conversions("quantize_with_transpose", "rowwise", 300, 520),
)


def repeat_parts(counts: Counts) -> list[Part]:
    return [functools.partial(_repeat, variant) for variant in _VARIANTS + _MORE_VARIANTS]


def thread_parts(counts: Counts) -> list[Part]:
    return [functools.partial(_in_threads, variant) for variant in _VARIANTS]


def leak_parts(counts: Counts) -> list[Part]:
    each = -(-counts.leak_calls // (len(_VARIANTS) * _WINDOWS))
    return [functools.partial(_leak, variant, each) for variant in _VARIANTS]


def _two_cases(variant: Variant, run: Run, coarse: bool) -> list[Case]:
    """They take turns, so that what a scratch buffer held before is never the right data."""
    return [draw(variant, run, coarse).on(run.device) for _ in range(2)]


def _repeat(variant: Variant, run: Run) -> int:
    cases = _two_cases(variant, run, coarse=False)
    with on_our_kernels():
        # A call with an `out` gets a new one each time.
        found = [
            [(case if case.out is None else case.on(run.device))() for case in cases]
            for _ in range(run.counts.rounds + 1)
        ]
    for case, (first, *later) in zip(cases, zip(*found, strict=True), strict=True):
        case.check(first)
        for pair in (pair for results in later for pair in zip(results, first, strict=True)):
            if not torch.equal(*(result.view(torch.uint8) for result in pair)):
                raise WrongResult("a repeated call gave other bits than the first")
    return len(cases) * len(found)


def _in_threads(variant: Variant, run: Run) -> int:
    """The threads' calls differ only in their data, so they meet in every cache."""
    backend: Any = torch.get_device_module(run.device)
    pairs = [_two_cases(variant, run, coarse=True) for _ in range(_THREADS)]
    backend.synchronize()
    start = threading.Barrier(_THREADS)
    # Triton's interpreter keeps a launch's state in globals.
    turn = threading.Lock() if is_interpreted() else contextlib.nullcontext()

    def work(cases: list[Case]) -> list[tuple[Case, Results]]:
        start.wait()
        backend.set_device(run.device)
        with backend.stream(backend.Stream()):
            ballast = torch.zeros(1 if is_interpreted() else 2**26, device=run.device)
            found = []
            for case in itertools.islice(itertools.cycle(cases), run.counts.rounds):
                with turn:
                    found.append((case, _between_writes(case, ballast)))
            backend.synchronize()
        return found

    with on_our_kernels(), ThreadPoolExecutor(_THREADS) as threads:
        everything = list(threads.map(work, pairs))
    for case, results in itertools.chain(*everything):
        case.check(results)
    return _THREADS * run.counts.rounds


def _between_writes(case: Case, ballast: torch.Tensor) -> Results:
    """The inputs are right only while this stream is at the call, and the stream runs late."""
    for _ in range(4):
        ballast.add_(1)
    fresh = case.on(ballast.device)
    results = fresh()
    for tensor in fresh.tensors:
        if tensor is not fresh.out:
            storage_of(tensor).view(torch.uint8).fill_(GUARD)
    return results


def _leak(variant: Variant, calls: int, run: Run) -> int:
    """A leak grows in every window of `calls` calls. A cache or an arena grows in some."""
    case = draw(variant, run, coarse=True).on(run.device)
    with on_our_kernels():
        case.check(case())
    used = [_memory_in_use(run.device)]
    for _ in range(_WINDOWS):
        for _ in range(calls):
            case()
        used.append(_memory_in_use(run.device))
    case.check(case())
    # Python's own caches take objects for a while, and the host's allocators take whole pages.
    allowed = {"device bytes": 0, "Python objects": 500 + calls // 10, "host bytes": 2**16 + calls}
    growth = {name: [y[name] - x[name] for x, y in itertools.pairwise(used)] for name in allowed}
    if leaks := [f"{name} {growth[name]}" for name in allowed if min(growth[name]) > allowed[name]]:
        raise WrongResult(f"each {calls} calls took more {', '.join(leaks)}")
    return _WINDOWS * calls


def _memory_in_use(device: torch.device) -> dict[str, int]:
    backend: Any = torch.get_device_module(device)
    backend.synchronize()
    gc.collect()
    return {
        "device bytes": 0 if device.type == "cpu" else backend.memory_allocated(),
        "Python objects": sys.getallocatedblocks(),
        "host bytes": int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE,
    }
