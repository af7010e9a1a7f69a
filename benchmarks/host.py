"""The host's time for one eager call, beside stock's."""

import functools
import itertools
import timeit
from collections.abc import Iterator

import torch

import torch_fp8_ascend as fp8
from benchmarks import timing
from benchmarks.results import Result
from benchmarks.scaled_mm import random_fp8, scales
from benchmarks.workers import Job

CALLS, ROUNDS = 100, 21  # few enough calls that the device's queue never fills
MS, N, K = (1, 16, 128, 512, 4096), 4096, 512


def measure(recipe: str, m: int) -> Result:
    a, b = random_fp8(m, K), random_fp8(N, K).t()
    given = (scales(m, 1), scales(1, N)) if recipe == "rowwise" else (scales(1), scales(1))
    call = functools.partial(torch._scaled_mm, a, b, *given, out_dtype=torch.bfloat16)
    runs: dict[str, list[float]] = {"stock": [], "default": [], "alone": []}
    for _, side in itertools.product(range(ROUNDS), runs):
        timing.serve(side)
        call()
        runs[side].append(timeit.timeit(call, torch.accelerator.synchronize, number=CALLS))
    stock, default, alone = (1e6 * min(seconds) / CALLS for seconds in runs.values())
    timing.serve("default")
    with fp8.record() as calls:
        call()
    work = f"host time, {'a routed call' if calls[0].path == 'vendor' else 'a call of our kernel'}"
    return Result(work, "stock", recipe, m, stock, default, alone)


def run() -> Iterator[Result]:
    return itertools.starmap(measure, itertools.product(("tensorwise", "rowwise"), MS))


def jobs() -> dict[str, Job]:
    return {"eager": run}
