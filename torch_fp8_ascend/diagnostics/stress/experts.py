"""Mixtures of experts agree with float64 on any routing, and give the same bits twice."""

import functools
import itertools
import typing

import torch

from torch_fp8_ascend.diagnostics.stress.common import Counts, Part, Run, on_our_kernels
from torch_fp8_ascend.scaling.layers import ACTIVATION_FUNCTIONS
from torch_fp8_ascend.scaling.sizes import round_up
from torch_fp8_ascend.testing.conversions import RECIPES
from torch_fp8_ascend.testing.formats import WrongResult
from torch_fp8_ascend.testing.mixtures import Mixtures, Routing

_SHARE = 100  # a mixture does the work of about this many random calls


def parts(counts: Counts) -> list[Part]:
    schemes = list(itertools.product(("dynamic", "weight_only", "static"), RECIPES))
    schemes = schemes[: max(1, counts.calls // _SHARE)]
    each = max(1, counts.calls // _SHARE // len(schemes))
    return [functools.partial(_check, *scheme, each) for scheme in schemes]


def _check(activations: str, recipe: str, calls: int, run: Run) -> int:
    rng = run.rng
    step = rng.choice([1, 16, 128])  # aligned weights may get loops of their own
    widths = (round_up(rng.randrange(*span), step) for span in ((130, 400), (24, 300)))
    sizes = rng.choice([3, 8, 40]), next(widths), next(widths)
    act_fn, top_k = rng.choice(sorted(ACTIVATION_FUNCTIONS)), rng.choice([1, 2, 8])
    for _ in range(calls):
        tokens, routing = rng.randrange(1, 256 // top_k), rng.choice(typing.get_args(Routing))
        drawn: dict[str, typing.Any] = {"routing": routing, "folded": activations == "weight_only"}
        variant = Mixtures(tokens, top_k, *sizes, recipe, act_fn, activations, **drawn)
        run.doing = str(variant)
        case = variant.draw(rng).on(run.device)
        with on_our_kernels():
            first, second = case(), case()
        case.check(first)
        if not torch.equal(first[0], second[0]):
            raise WrongResult("two runs of one call gave different bits")
    return calls
