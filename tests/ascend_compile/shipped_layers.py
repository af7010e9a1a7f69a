"""The kernels of whole layers, on either chip: mixtures of experts, and gated MLPs."""

import dataclasses
import itertools
import math
import random
from unittest import mock

import torch
import torch.nn.functional as F

import torch_fp8_ascend as fp8
from tests import recipes
from tests.ascend_compile.capture import job_for
from tests.ascend_compile.launching import TARGET, is_inductors_own, launches_of
from tests.forms import preferring_prefill_tile
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32, randn
from tests.mlps import Mlp
from torch_fp8_ascend import backends
from torch_fp8_ascend.backends import planner
from torch_fp8_ascend.reference import quantize as reference
from torch_fp8_ascend.scaling.recipes import Recipe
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


def at_tile(rank, function, *args, scaled_dot=False, compile=None):
    """The launches of a call whose GEMMs all take their nth largest tile, or else the smallest."""

    def tiles(request, multiply):
        offered = [x for x in TARGET.tiles(request, multiply) if request.covers_spans(x.n)]
        offered = [x for x in offered if not x.unpacks]
        return sorted(offered, key=lambda x: -x.area)[min(rank, len(offered) - 1) :][:1]

    target = dataclasses.replace(TARGET, tiles=tiles, scaled_dot=scaled_dot, launch_cost=math.inf)
    return launches_on(target, function, *args, compile=compile)


def launches_on(target, function, *args, compile=None):
    with (
        mock.patch.object(backends, "target_for", lambda _: target),
        mock.patch("npu_double.kernels.exact_run"),
    ):
        return launches_of(function, *args, compile=compile)


def described(launch, name):
    sizes = [launch.arguments.get(f"BLOCK_{x}") for x in "MNK"]
    role = "gated" if launch.arguments.get("GATED") else launch.kernel.__name__
    role = role.removeprefix("triton_tem_fused_")[:24]
    name = ", ".join(filter(None, (name, role, "x".join(str(x) for x in sizes if x))))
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


def at_prefill_tile(rank, recipe, **changes):
    case = drawn(tokens=40, recipe=recipe, activations="weight_only", **changes)
    target = dataclasses.replace(TARGET, tiles=preferring_prefill_tile(rank))
    return [described(x, f"experts' prefill, {recipe}") for x in launches_on(target, case)]


def prefill_jobs():
    """The 910B's tall tiles for weight-only experts, and the launches that may redo them."""
    yield from at_prefill_tile(0, "128x128")[1:]
    for recipe, rank in itertools.product(("rowwise", "1x128", "128x128", "1x32"), range(2)):
        yield from at_prefill_tile(rank, recipe)[1:3]


def every_prefill_tile_jobs():
    sizes = {}, {"hidden": 512, "intermediate": 256}, {"hidden": 403, "intermediate": 271}
    for recipe, rank in itertools.product(RECIPES, range(3)):
        for changes in (
            *sizes,
            *({"act_fn": x} for x in ("silu", "gelu_tanh", "relu")),
            {"styles": (Style("columns"),) * 2},
            {"dtypes": (BF16 if Recipe(recipe).span else FP16, E5M2, FP32, torch.int64)},
        ):
            for job in at_prefill_tile(rank, recipe, **changes)[1:3]:
                yield job | {"name": f"{job['name']}, {changes}"}


def gradient_jobs():
    """The GEMM in fp32, both ways, with each kind of scale and each order of the weights."""
    for recipe, order in (
        *((x, "rows") for x in ("rowwise", "128x128", "1x32")),
        *((x, "columns") for x in ("tensorwise", "1x128", "1x32")),
    ):
        args = drawn(recipe=recipe, activations="weight_only", styles=(Style(order),) * 2).args
        launches = at_tile(0, torch.ops.fp8_ascend.fused_experts_backward, args[0], *args)
        for launch, way in zip(launches, ("forward", "backward"), strict=False):
            yield described(launch, f"experts in fp32, {way}, {recipe} by {order}")


def every_expert_tile_jobs():
    for recipe, activations in itertools.product(RECIPES, ("dynamic", "static", "weight_only")):
        case = drawn(recipe=recipe, activations=activations)
        name = f"experts, {recipe}, {activations}"
        gated = (described(at_tile(rank, case)[1], name) for rank in range(6))
        yield from {job["name"]: job for job in gated}.values()


def layer_jobs():
    """A compiled MLP with a GELU, at its largest tiles and with the prologue of a decode."""
    gelu = {"join": lambda gate, up: F.gelu(gate) * up, "sizes": (576, 384)}
    for recipe, m, merged in (
        ("128x128", 1, False),
        ("128x128", 16, True),
        ("128x128", 130, False),
        ("rowwise", 5, False),
        ("rowwise", 130, True),
        ("1x32", 5, False),
        ("1x32", 100, True),
    ):
        model, name = Mlp(merged, **gelu).converted(recipe), f"MLP, {recipe}, M={m}"
        for is_native in (False, True) if recipe == "1x32" and not EMULATED else (False,):
            for layer in (model.gate, model.up, model.down) * is_native:
                layer.weight = layer.weight.view(torch.uint8).t().contiguous().t().view(E4M3)
            with torch.no_grad():
                launches = at_tile(
                    0, model, randn(m, 576, dtype=BF16), scaled_dot=is_native, compile={}
                )
            ours = (x for x in launches if not is_inductors_own(x))
            yield from (described(x, name + ", dot_scaled" * is_native) for x in ours)


def cast_jobs():
    """Compiled: a cast in squares, casts along both axes, and a grouped GEMM with its cast."""

    def squares(x, weight, smooth):
        return fp8.linear(x, *fp8.quantize(F.silu(weight * smooth), "128x128"), recipe="128x128")

    def both_axes(x):
        pairs = (reference.quantize(y, Recipe.ROWWISE, E4M3, native=True) for y in (x, x.t()))
        return [
            recipes.linear((a.contiguous(), s), a[:16].contiguous(), s[:16].t(), None)
            for a, s in pairs
        ]

    def grouped(x, stack, of_stack, offs):
        data, scales = fp8.quantize(recipes.silu_and_multiply(x), "1x128")
        return F.gelu(torch._scaled_grouped_mm(data, stack.mT, scales, of_stack.mT, offs))

    offs = torch.tensor([5, 5, 38], dtype=torch.int32).to("npu")
    calls = [
        (squares, randn(40, 300, dtype=BF16), randn(200, 300), randn(300)),
        (grouped, randn(140, 1024, dtype=BF16), *fp8.quantize(randn(3, 200, 512), "128x128"), offs),
    ]
    for function, *args in calls + [(both_axes, randn(1100, 4096, dtype=BF16))] * (not EMULATED):
        ours = (x for x in at_tile(0, function, *args, compile={}) if not is_inductors_own(x))
        yield from (described(x, f"compiled {function.__name__}") for x in ours)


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
