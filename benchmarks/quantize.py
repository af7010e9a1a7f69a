"""`quantize` beside an elementwise kernel's bandwidth."""

import functools
from collections.abc import Iterator

import torch

import torch_fp8_ascend as fp8
from benchmarks import timing
from benchmarks.results import Result
from benchmarks.workers import Job
from torch_fp8_ascend.reference import quantize as reference
from torch_fp8_ascend.scaling.recipes import Recipe

SHAPES = ((8192, 4096), (16384, 2560), (8192, 8192), (4096, 9728), (4096, 14336), (4096, 28672))
# The bytes that a recipe must move for each bf16 element. A tensorwise amax is a pass of its own.
BYTES = {"rowwise": 2 + 1, "tensorwise": 2 + 2 + 1, "1x128": 3, "128x128": 3, "1x32": 3}
ELEMENTWISE_BYTES = 2 + 2


def check(x: torch.Tensor, recipe: str) -> None:
    """The last rows, unless the scale depends on them all."""
    rows = len(x) if recipe == "tensorwise" else 128
    data = fp8.quantize(x, recipe)[0]
    right = reference.quantize(x[-rows:], Recipe(recipe), data.dtype)[0]
    if not torch.equal(data[-rows:].view(torch.uint8), right.view(torch.uint8)):
        raise AssertionError(f"wrong {recipe} result for {tuple(x.shape)}")


def run(m: int, k: int) -> Iterator[Result]:
    count = timing.copies_to_rotate(2 * m * k)
    xs = [torch.randn(m, k, device=timing.accelerator()).bfloat16() for _ in range(count)]
    graphs = {"elementwise": timing.capture(torch.neg, xs)}
    for recipe in BYTES:
        check(xs[0], recipe)
        graphs[recipe] = timing.capture(functools.partial(fp8.quantize, recipe=recipe), xs)
    times = timing.microseconds(graphs, count)
    for recipe, size in BYTES.items():
        least, ours = times["elementwise"] * size / ELEMENTWISE_BYTES, times[recipe]
        yield Result(f"quantise, {recipe}", "bandwidth", f"K={k}", m, least, ours, ours)


def jobs() -> dict[str, Job]:
    return {f"{m}x{k}": functools.partial(run, m, k) for m, k in SHAPES}
