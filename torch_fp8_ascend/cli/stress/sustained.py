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

from torch_fp8_ascend.cli.probe_data import WrongResult
from torch_fp8_ascend.cli.stress.buffers import GUARD, Style, storage_of
from torch_fp8_ascend.cli.stress.case import (
    Case,
    Counts,
    Part,
    Results,
    Run,
    Variant,
    check_same_bits,
    draw,
    on_our_kernels,
    only,
)
from torch_fp8_ascend.cli.stress.conversions import Conversions
from torch_fp8_ascend.cli.stress.gemms import Gemms
from torch_fp8_ascend.cli.stress.reference import FP32
from torch_fp8_ascend.targets.environment import is_interpreted

_THREADS = 4
_WINDOWS = 4
_LONG_K, _BLOCKS = only(8208), ("1x128", "128x128")
# fp32 outputs, so that no rounding hides a sum taken in another order.
_VARIANTS: tuple[Variant, ...] = (
    Gemms(only(37), only(80), only(272), out=FP32, bias=FP32),
    Gemms(only(5), only(48), _LONG_K, out=FP32),  # its sum is split
    Gemms(only(40), only(48), only(144), form="m", out=FP32),
    Conversions("quantize", "tensorwise", only(70), only(200)),
    Gemms(only(21), only(43), only(75), form="out", v2=True, style_rest=Style(gaps="odd")),
    Gemms(only(24), only(80), only(272), form="layer", out=FP32),  # one kernel feeds the next
)
_MORE_VARIANTS: tuple[Variant, ...] = (
    Gemms(only(16), only(256), _LONG_K, _BLOCKS, out=FP32),
    Gemms(only(100), only(128), _LONG_K, out=FP32, fast=True),
    Gemms(only(1500), only(1552), only(272), out=FP32),
    Gemms(only(700), only(784), only(400), _BLOCKS, out=FP32),
    Gemms(only(600), only(272), only(2064), form="layer", out=FP32),
    Gemms(only(70), only(80), only(1040), form="k", out=FP32),
    Conversions("with transpose", "rowwise", only(300), only(520)),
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
        for results in later:
            check_same_bits(results, first)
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
