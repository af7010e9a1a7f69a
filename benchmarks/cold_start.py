"""The first call in a new process with empty caches."""

import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import linear, race, timing
from benchmarks.results import Result
from benchmarks.shapes import LAYERS
from benchmarks.workers import Job

CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")
M = 16


def first_call_us(how: str, side: str) -> float:
    (n, k), device = LAYERS["Llama-3-8B"]["o"], timing.accelerator()
    # Made on the host, since no kernel may be compiled yet.
    a, w = (torch.randint(64, (rows, k)).byte().to(device) for rows in (M, n))
    a, w = a.view(torch.float8_e4m3fn), w.view(torch.float8_e4m3fn)
    x, scale_a, scale_b = torch.randn(M, k).bfloat16(), torch.rand(M, 1), torch.rand(1, n)
    x, scale_a, scale_b = x.to(device), scale_a.to(device), scale_b.to(device)
    timing.serve(side)

    def call() -> None:
        if how == "eager":
            torch._scaled_mm(a, w.t(), scale_a, scale_b, out_dtype=torch.bfloat16)
        else:
            torch.compile(linear.linear, mode=race.COMPILE_MODES.get(side))(x, w, scale_b, False)
        torch.accelerator.synchronize()

    return 1e6 * timeit.timeit(call, number=1)


def in_new_process(how: str, side: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, "-m", "benchmarks.cold_start", how, side
        environment = os.environ | dict.fromkeys(CACHES, folder)
        del environment["TORCHINDUCTOR_COMPILE_THREADS"]
        return float(subprocess.check_output(command, env=environment))


def run() -> Iterator[Result]:
    """The processes run side by side, and hardly use the card."""
    rows = ("eager", "stock"), ("compiled", "stock"), ("compiled", "max-autotune")
    cases = [*rows, ("eager", "default"), ("compiled", "default")]
    with ThreadPoolExecutor(len(cases)) as pool:
        times = dict(zip(cases, pool.map(lambda case: in_new_process(*case), cases), strict=True))
    for how, peer in rows:
        ours = times[how, "default"]
        yield Result(f"first call, {how}", peer, "Llama-3-8B o", M, times[how, peer], ours, ours)


def jobs() -> dict[str, Job]:
    return {"Llama-3-8B": run}


if __name__ == "__main__":
    print(first_call_us(*sys.argv[1:]))
