"""The host's time for one eager call, beside stock's: python -m benchmarks.host"""

import functools
import timeit

import torch

import torch_fp8_ascend as fp8
from benchmarks import timing
from benchmarks.scaled_mm import random_fp8

CALLS, ROUNDS = 200, 15  # few enough calls that the device's queue never fills


def main() -> None:
    device = timing.accelerator()
    print("| scales | M | stock | ours | ratio |")
    for recipe, m in (("tensorwise", 16), ("rowwise", 16), ("tensorwise", 512), ("rowwise", 512)):
        shapes = ((m, 1), (1, 512)) if recipe == "rowwise" else ((1,), (1,))
        scale_a, scale_b = (torch.rand(shape, device=device) for shape in shapes)
        a, b = random_fp8(m, 512), random_fp8(512, 512).t()
        call = functools.partial(torch._scaled_mm, a, b, scale_a, scale_b, out_dtype=torch.bfloat16)
        times = []
        for switch in (fp8.disable, fp8.enable):
            switch(device)
            runs = timeit.repeat(call, torch.accelerator.synchronize, number=CALLS, repeat=ROUNDS)
            times.append(1e6 * min(runs) / CALLS)
        print(f"| {recipe} | {m} | {times[0]:.1f} | {times[1]:.1f} | {times[1] / times[0]:.2f}x |")
    print(f"Microseconds. {timing.describe_machine()}")


if __name__ == "__main__":
    main()
