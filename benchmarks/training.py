"""A torchao float8 training step, compiled, beside stock `torch.compile`."""

import copy
import functools
import itertools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from benchmarks import timing
from benchmarks.race import Race
from benchmarks.results import Result
from benchmarks.shapes import LAYERS
from benchmarks.workers import Job

TOKENS = 4096
# Gradients in e5m2 keep two bits.
ERROR_LIMIT = 0.2


class Mlp(nn.Module):
    def __init__(self, shapes: dict[str, tuple[int, int]]) -> None:
        super().__init__()
        self.up, self.down = (nn.Linear(*shapes[x][::-1], bias=False) for x in ("up", "down"))
        self.norm = nn.RMSNorm(self.up.in_features)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self.up(self.norm(x)).chunk(2, -1)
        return self.down(F.silu(gate) * up)


def run(model: str, recipe: str) -> Iterator[Result]:
    """Forward and backward. The optimiser's work is the same on every side, and is left out."""
    with timing.accelerator():
        wide = Mlp(LAYERS[model]).bfloat16()
        x, upstream = torch.randn(2, TOKENS, wide.up.in_features).bfloat16()
    config = Float8LinearConfig.from_recipe_name(recipe)
    narrow = convert_to_float8_training(copy.deepcopy(wide), config=config)
    x = x.clone().requires_grad_()

    def gradients(module: nn.Module, output: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.autograd.grad(output, [x, *module.parameters()], upstream)

    right = gradients(wide, wide(x))
    del wide

    def check(side: str, found: tuple[torch.Tensor, ...]) -> None:
        for got, expected in zip(found, right, strict=True):
            error = (got - expected).norm() / expected.norm()
            assert error < ERROR_LIMIT, f"{side} is {error:.0%} from bf16"

    race, backward = Race([x] * 2, check), functools.partial(gradients, narrow)
    race.enter_compiled("stock", narrow, backward)
    race.enter_ours_compiled(narrow, backward)
    yield race.result(f"torchao training step, {recipe}", "stock", model, TOKENS)


def jobs() -> dict[str, Job]:
    cases = itertools.product(LAYERS, ("tensorwise", "rowwise"))
    return {" ".join(case): functools.partial(run, *case) for case in cases}
