"""The first call in a new process with empty caches: python -m benchmarks --only cold_start"""

import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Iterator

import torch

from benchmarks import linear, race, timing
from benchmarks.results import Result
from benchmarks.shapes import LAYERS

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
            torch.compile(linear.linear, mode=race.COMPILE_MODES[side])(x, w, scale_b, False)
        torch.accelerator.synchronize()

    return 1e6 * timeit.timeit(call, number=1)


def in_new_process(how: str, side: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = sys.executable, "-m", "benchmarks.cold_start", how, side
        return float(
            subprocess.check_output(command, env=os.environ | dict.fromkeys(CACHES, folder))
        )


def run() -> Iterator[Result]:
    for how, stock_modes in (("eager", ["default"]), ("compiled", ["default", "max-autotune"])):
        ours = in_new_process(how, "ours")
        for mode in stock_modes:
            work = f"first call, {how}" + f", against {mode}" * (how == "compiled")
            yield Result(work, "Llama-3-8B o", M, ours, in_new_process(how, mode))


if __name__ == "__main__":
    print(first_call_us(*sys.argv[1:]))
