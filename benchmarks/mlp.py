"""RMSNorm and a gated MLP, compiled, beside stock `torch.compile`."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F

from benchmarks import timing
from benchmarks.linear import compiled_race, linear, weight_scale
from benchmarks.race import Function
from benchmarks.results import Result
from benchmarks.scaled_mm import in_turn, rotated_weights
from benchmarks.shapes import LAYERS
from benchmarks.workers import Job

# The recipe, M, and whether accumulation is fast. cuBLAS takes blocks only if 4 divides M.
CASES = (
    *(("rowwise", m, False) for m in (1, 16, 4096)),
    ("rowwise", 4096, True),
    *(("128-block", m, False) for m in (4, 16, 4096)),
)


def prepared(model: str, recipe: str, m: int, fast: bool) -> tuple[Function, list]:
    ups, downs = (in_turn(rotated_weights(*LAYERS[model][x]), m) for x in ("up", "down"))
    up_scale, down_scale = weight_scale(ups[0], recipe), weight_scale(downs[0], recipe)
    x = torch.randn(m, ups[0].shape[1], device=timing.accelerator()).bfloat16()

    def mlp(weights: Sequence[torch.Tensor]) -> torch.Tensor:
        wide = x.float()
        normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        gate, up = linear(normed, weights[0], up_scale, fast).chunk(2, -1)
        return linear(F.silu(gate) * up, weights[1], down_scale, fast)

    return mlp, list(zip(ups, downs, strict=False))


def run(model: str, recipe: str, m: int, fast: bool) -> Iterator[Result]:
    mlp, weights = prepared(model, recipe, m, fast)
    size = "M <= 16" if m <= 16 else f"M = {m}{', fast' * fast}"
    least = sum(x.nbytes for x in weights[0]) + 4 * m * weights[0][0].shape[1]
    race = compiled_race(mlp, weights, ["stock"])
    yield race.result(f"compiled RMSNorm and MLP, {recipe}, {size}", "stock", model, m, 0, least)


def jobs() -> dict[str, Job]:
    return {
        f"{model} {recipe} {m}{' fast' * fast}": functools.partial(run, model, recipe, m, fast)
        for model, (recipe, m, fast) in itertools.product(LAYERS, CASES)
    }
