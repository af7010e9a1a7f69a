"""The kernels of whole layers, on either chip: mixtures of experts, and gated MLPs."""

import dataclasses
import itertools
import random
from unittest import mock

import torch

from tests.ascend_compile.capture import job_for
from tests.ascend_compile.launching import TARGET, launches_of
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32
from torch_fp8_ascend import backends
from torch_fp8_ascend.backends import planner
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.conversions import RECIPES
from torch_fp8_ascend.testing.mixtures import Mixtures

EMULATED = TARGET.fp8 == "emulated"
MIXTURE = Mixtures(tokens=3, top_k=2, experts=3, hidden=400, intermediate=272)
SCHEMES = [
    *itertools.product(("rowwise", "128x128", "1x32"), ("dynamic", "weight_only")),
    ("tensorwise", "static"),
    ("1x128", "dynamic"),
]


def at_tile(rank, function, *args, scaled_dot=False):
    """The launches of a call whose GEMMs all take their nth largest tile, or else the smallest."""

    def tiles(request, multiply):
        offered = [x for x in TARGET.tiles(request, multiply) if request.covers_spans(x.n)]
        return sorted(offered, key=lambda x: -x.area)[min(rank, len(offered) - 1) :][:1]

    target = dataclasses.replace(TARGET, tiles=tiles, scaled_dot=scaled_dot)
    with (
        mock.patch.object(backends, "target_for", lambda _: target),
        mock.patch("npu_double.kernels.exact_run"),
    ):
        return launches_of(function, *args)


def described(launch, name):
    sizes = [launch.arguments.get(f"BLOCK_{x}") for x in "MNK"]
    role = "gated" if launch.arguments.get("GATED") else launch.kernel.__name__
    name = f"{name}, {role}, {'x'.join(str(x) for x in sizes if x)}"
    return job_for(launch, name) | {"bytes": EMULATED}


def drawn(**changes):
    """GELU needs the most UB."""
    mixture = dataclasses.replace(MIXTURE, **{"act_fn": "gelu"} | changes)
    return mixture.draw(random.Random(0)).on("npu")


def experts_jobs():
    """The largest tiles, and for published checkpoints' schemes those of decoding too."""
    for recipe, activations in SCHEMES:
        case = drawn(recipe=recipe, activations=activations)
        name = f"experts, {recipe}, {activations}"
        yield from (described(x, name) for x in at_tile(0, case)[:-1])
        if recipe == "128x128" and activations != "static":
            yield described(at_tile(-1, case)[1], name)
    if not EMULATED:
        case = drawn(recipe="1x32", hidden=576, intermediate=320, styles=(Style("columns"),) * 2)
        launches = at_tile(0, case, scaled_dot=True)
        yield from (described(x, "experts, dot_scaled") for x in launches[1::2])


def every_expert_tile_jobs():
    for recipe, activations in itertools.product(RECIPES, ("dynamic", "static", "weight_only")):
        case = drawn(recipe=recipe, activations=activations)
        name = f"experts, {recipe}, {activations}"
        gated = (described(at_tile(rank, case)[1], name) for rank in range(6))
        yield from {job["name"]: job for job in gated}.values()


def routing_jobs():
    """DeepSeek-V3's sizes, and the other dtypes and activations."""
    for recipe, act_fn, experts, most, dtypes in (
        ("128x128", "silu", 256, 0, (BF16, E4M3, FP32, torch.int32)),
        ("1x32", "gelu_tanh", 512, 2**18, (FP32, E4M3, BF16, torch.int64)),
        ("rowwise", "relu", 8, 2**18, (FP16, E5M2, FP16, torch.int64)),
    ):
        sizes = {"top_k": 8, "experts": 1, "hidden": 2064, "intermediate": 16}
        x, *args = drawn(recipe=recipe, act_fn=act_fn, dtypes=dtypes, **sizes).args
        stacks = [y.expand(experts, *y.shape[1:]) for y in args[:4]]
        with mock.patch.object(planner, "_MOST_UNCOUNTED", most):
            launches = at_tile(0, torch.ops.fp8_ascend.fused_experts, x, *stacks, *args[4:])
        yield from (described(y, f"{experts} experts, {recipe}, {act_fn}") for y in launches)
