"""A compiled, dynamically quantised linear layer, beside stock `torch.compile`."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import timing
from benchmarks.race import Function, Race
from benchmarks.results import Result
from benchmarks.scaled_mm import in_turn, rotated_weights, scales
from benchmarks.shapes import EVERY_LAYER
from benchmarks.workers import Job

Tensor = torch.Tensor
_AUTOTUNED = ("Llama-3-8B qkv", "Llama-3-8B down")  # the search takes a minute for each case
_AFTER: dict[str, Function] = {"": lambda y: y, "ReLU": F.relu, "GELU": F.gelu}


def linear(x: Tensor, weight: Tensor, weight_scale: Tensor, fast: bool) -> Tensor:
    """With rowwise scales, or with blocks of 128 if the weight has those."""
    has_blocks = weight_scale.shape[1] != len(weight)
    spans = x.unflatten(1, (-1, 128)) if has_blocks else x
    scale = 448.0 / spans.abs().amax(-1, keepdim=True).float().clamp(min=1e-12)
    data = (spans.float() * scale).clamp(-448, 448).to(weight.dtype).flatten(1)
    scale = (1 / scale).flatten(1)
    if has_blocks and x.is_cuda and not timing.is_ours():  # cuBLAS wants them along M
        scale = scale.t().contiguous().t()
    return torch._scaled_mm(data, weight.t(), scale, weight_scale, None, None, x.dtype, fast)


def weight_scale(weight: Tensor, recipe: str = "rowwise") -> Tensor:
    n, k = weight.shape
    return (scales(1, n) if recipe == "rowwise" else scales(n // 128, k // 128).t()) / k**0.5


def compiled_race(function: Function, inputs: Sequence[Any], peers: Sequence[str]) -> Race:
    timing.serve("alone")
    right = function(inputs[0]).float()

    def check(side: str, result: Tensor) -> None:
        # Stock skips a bf16 rounding, which changes some FP8 codes.
        error = (result.float() - right).norm() / right.norm()
        assert error < (0.02 if side in timing.OURS else 0.08), f"{side} is {error:.1%} from eager"

    race = Race(inputs, check)
    for peer in peers:
        race.enter_compiled(peer, function)
    race.enter_ours_compiled(function)
    return race


def run(layer: str, m: int, after: str = "") -> Iterator[Result]:
    """A large layer ends in an activation, which our kernel can fuse and the vendor's cannot."""
    n, k = EVERY_LAYER[layer]
    weights = in_turn(rotated_weights(n, k), m)
    x, scale = torch.randn(m, k, device=weights[0].device).bfloat16(), weight_scale(weights[0])
    peers = ["stock"] + ["max-autotune"] * (layer in _AUTOTUNED and not after)
    race = compiled_race(lambda w: _AFTER[after](linear(x, w, scale, bool(after))), weights, peers)
    work = f"and {after}, rowwise, M = {m}, fast" if after else "layer, rowwise, M <= 16"
    least = x.nbytes + n * k + 2 * m * n
    yield from (race.result(f"compiled linear {work}", peer, layer, m, 0, least) for peer in peers)


def jobs() -> dict[str, Job]:
    cases: list[Any] = [*itertools.product(EVERY_LAYER, (1, 16))]
    cases += itertools.product(
        [x for x in EVERY_LAYER if x.endswith("up")], [4096], ["ReLU", "GELU"]
    )
    return {" ".join(map(str, case)): functools.partial(run, *case) for case in cases}
