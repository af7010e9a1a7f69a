"""Mixtures of experts agree with float64 on any routing, and give the same bits twice."""

import functools
import itertools
import typing
from dataclasses import replace

import torch

from torch_fp8_ascend import backends
from torch_fp8_ascend.diagnostics.stress.common import Counts, Part, Run, on_our_kernels
from torch_fp8_ascend.runtime import selector
from torch_fp8_ascend.runtime.unfused_experts import Fp32Product
from torch_fp8_ascend.scaling.layers import ACTIVATION_FUNCTIONS
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import round_up
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.conversions import RECIPES
from torch_fp8_ascend.testing.formats import E4M3, WrongResult
from torch_fp8_ascend.testing.mixtures import OVERFLOWING_GAIN, Mixtures, Routing, draw_product

_SHARE = 100  # a mixture does the work of about this many random calls


def parts(counts: Counts) -> list[Part]:
    schemes = list(itertools.product(("dynamic", "weight_only", "static"), RECIPES))
    schemes = schemes[: max(1, counts.calls // _SHARE)]
    each = max(1, counts.calls // _SHARE // len(schemes))
    mixtures = [functools.partial(_check, *scheme, each) for scheme in schemes]
    return [*mixtures, *(functools.partial(_check_fp32_gemm, x) for x in RECIPES[: len(schemes)])]


def _check(activations: str, recipe: str, calls: int, run: Run) -> int:
    rng = run.rng
    step = rng.choice([1, 16, 128])  # aligned weights may get loops of their own
    widths = (round_up(rng.randrange(*span), step) for span in ((130, 400), (24, 300)))
    sizes = rng.choice([3, 8, 40]), next(widths), next(widths)
    act_fn, top_k = rng.choice(sorted(ACTIVATION_FUNCTIONS)), rng.choice([1, 2, 8])
    for _ in range(calls):
        tokens, routing = rng.randrange(1, 256 // top_k), rng.choice(typing.get_args(Routing))
        variant = Mixtures(tokens, top_k, *sizes, recipe, act_fn, activations, routing=routing)
        if activations == "weight_only":
            variant = replace(variant, folded=True, gain=rng.choice((0, OVERFLOWING_GAIN)))
        run.doing = str(variant)
        case = variant.draw(rng).on(run.device)
        with on_our_kernels():
            first, second = case(), case()
        case.check(first)
        if not torch.equal(first[0], second[0]):
            raise WrongResult("two runs of one call gave different bits")
    return calls


def _check_fp32_gemm(recipe: str, run: Run) -> int:
    target, k_major = backends.require_target(run.device), run.rng.choice([True, False])
    style = Style("rows" if k_major else "columns")
    for backward in False, True:
        work = Fp32Product(target, run.device, Recipe(recipe), E4M3, k_major, backward)
        rows = run.rng.randrange(1, 300)
        run.doing = f"{work.what}: {recipe}, {rows} rows, {k_major=}, {backward=}"
        case = draw_product(recipe, E4M3, style, backward, rows, run.rng).on(run.device)
        if (path := selector.select(work)).config is None:
            raise WrongResult(f"our triton kernel did not run, but torch ({path.reason})")
        case.check([work.run(path, *case.args)])
    return 2
