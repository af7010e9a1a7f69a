"""The host's time for one eager call, beside stock's: python -m benchmarks.host"""

import functools
import itertools
import timeit
from collections.abc import Iterator

import torch

from benchmarks import results, timing
from benchmarks.results import Result
from benchmarks.scaled_mm import random_fp8

CALLS, ROUNDS = 100, 21  # few enough calls that the device's queue never fills
MS, N, K = (1, 16, 128, 512, 4096), 4096, 512


def measure(recipe: str, m: int) -> Result:
    a, b = random_fp8(m, K), random_fp8(N, K).t()
    shapes = ((m, 1), (1, N)) if recipe == "rowwise" else ((1,), (1,))
    scale_a, scale_b = (torch.rand(shape, device=a.device) for shape in shapes)
    call = functools.partial(torch._scaled_mm, a, b, scale_a, scale_b, out_dtype=torch.bfloat16)
    runs: dict[str, list[float]] = {"ours": [], "stock": []}
    for _, side in itertools.product(range(ROUNDS), runs):
        timing.serve(side)
        call()
        runs[side].append(timeit.timeit(call, torch.accelerator.synchronize, number=CALLS))
    ours, stock = (1e6 * min(seconds) / CALLS for seconds in runs.values())
    return Result("host time of an eager call", recipe, m, ours, stock)


def run() -> Iterator[Result]:
    return itertools.starmap(measure, itertools.product(("tensorwise", "rowwise"), MS))


if __name__ == "__main__":
    print(results.table(results.collect(run())), timing.describe_machine(), sep="\n")
