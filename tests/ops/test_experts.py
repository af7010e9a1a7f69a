"""`fused_experts` against float64, element by element."""

import dataclasses
import math
import random
from unittest import mock

import pytest
import torch

import torch_fp8_ascend as fp8
from tests.comparing import assert_same_bits
from tests.compiling import compiled
from tests.devices import DEVICE, launches, refusal, set_target
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32
from torch_fp8_ascend.backends import planner
from torch_fp8_ascend.runtime import launch_cache
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.conversions import RECIPES
from torch_fp8_ascend.testing.mixtures import Mixtures

SMALL = Mixtures(tokens=5, top_k=3, experts=4, hidden=200, intermediate=168)
FOUR = ["dispatch_kernel", "experts_mm_kernel", "experts_mm_kernel", "combine_kernel"]


@pytest.fixture(autouse=True)
def fused_wherever_possible(monkeypatch):
    """At these sizes, a GPU would give the activation a launch of its own."""
    if DEVICE == "cuda":
        set_target(monkeypatch, launch_cost=math.inf)


def drawn(kind="coarse", **changes):
    return dataclasses.replace(SMALL, **changes).draw(random.Random(0), kind).on(DEVICE)


def kernels_of(case):
    with launches() as kernels:
        results = case()
    case.check(results)
    return kernels


@pytest.mark.parametrize("activations", ["dynamic", "static", "weight_only"])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("fp8_unit", [True, False], ids=["fp8", "bytes"])
def test_every_recipe_at_sizes_that_end_inside_a_block(monkeypatch, recipe, activations, fp8_unit):
    if not fp8_unit:
        monkeypatch.setenv("TORCH_FP8_ASCEND_FORCE", "bytes")
    kernels = kernels_of(drawn(recipe=recipe, activations=activations))
    by_rows = activations == "dynamic" and "128" not in recipe
    converts = by_rows or (not fp8_unit and activations != "weight_only")
    assert kernels[:2] + kernels[2 + converts :] == FOUR


@pytest.mark.parametrize(
    ("act_fn", "dtypes"),
    [
        ("silu", (FP32, E4M3, BF16, torch.int32)),
        ("gelu", (FP16, E5M2, FP16, torch.int64)),
        ("gelu_tanh", (FP32, E4M3, FP32, torch.int32)),
        ("relu", (BF16, E5M2, BF16, torch.int32)),
    ],
)
def test_every_activation_and_dtype(act_fn, dtypes):
    assert kernels_of(drawn(act_fn=act_fn, dtypes=dtypes, intermediate=128)) == FOUR


@pytest.mark.no_cuda  # a GPU has a sort of its own
@pytest.mark.parametrize("routing", ["random", "one expert", "other ranks"])
@pytest.mark.parametrize("counted", [False, True])
def test_any_routing_whoever_counts_the_ids(monkeypatch, routing, counted):
    monkeypatch.setattr(planner, "_MOST_UNCOUNTED", 0 if counted else 2**18)
    set_target(monkeypatch)
    case = drawn(tokens=23, experts=37, hidden=64, intermediate=32, routing=routing)
    assert kernels_of(case) == ["count_kernel"] * counted + FOUR


@pytest.mark.parametrize("recipe", ["rowwise", "128x128"])
def test_tall_tiles_long_rows_and_values_that_round(recipe):
    assert kernels_of(drawn("normal", recipe=recipe, tokens=70, top_k=1, experts=2, hidden=136))
    assert kernels_of(drawn(recipe=recipe, tokens=2, top_k=2, hidden=2100, intermediate=24))


@pytest.mark.no_cuda  # the bound allows for its narrow accumulator
def test_the_bound_is_tight_enough_to_tell_activations_apart():
    case = drawn(act_fn="gelu", dtypes=(FP32, E4M3, FP32, torch.int64))
    other = case.op(*case.args[:8], "gelu_tanh", *case.args[9:])
    with pytest.raises(AssertionError, match="elements are wrong"):
        case.check([other])


def test_any_strides():
    case = drawn(styles=(Style("columns"), Style("rows", "odd")))
    x, *weights, router, ids = case.args[:7]
    x, router, ids = (y.t().contiguous().t() for y in (x, router, ids))
    case.args = x, *weights, router, ids, *case.args[7:]
    assert kernels_of(case) == kernels_of(case) == FOUR


@pytest.mark.parametrize("size", ["tokens", "top_k"])
def test_nothing_routed_gives_zeros_with_no_launch(size):
    assert kernels_of(drawn(routing="random", **{size: 0})) == []


def test_a_nan_stays_in_its_own_token():
    case = drawn()
    (clean,), x = case(), case.args[0]
    x[2, 130] = torch.nan
    (out,) = case()
    assert out[2].isnan().all()
    assert_same_bits(out[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@pytest.mark.parametrize("recipe", ["rowwise", "1x32"])
def test_a_later_call_replays_with_the_same_bits_and_no_host_sync(recipe):
    first, second = drawn(recipe=recipe), drawn(recipe=recipe, routing="random")
    (before,) = first()
    with mock.patch("torch_fp8_ascend.runtime.experts.read_mixture", side_effect=AssertionError):
        second.check(second())
        assert_same_bits(first()[0], before)


def test_scratch_memory_is_in_proportion_to_the_tokens_routed():
    def scratch(**changes):
        launch_cache.entries.clear()
        drawn(hidden=128, intermediate=128, **changes)()
        (entry,) = launch_cache.entries.values()
        return sum(
            allocate(torch.empty(0, device=DEVICE)).nbytes for allocate in entry.allocators[1:]
        )

    # For each pair: two FP8 rows with a scale each, its result, its place and its weight.
    assert scratch() == 15 * (2 * (128 + 4) + 256 + 8) + 4 * 4
    assert scratch(experts=30) - scratch() == 26 * 4


def test_it_compiles_whole_with_a_gradient():
    x, *rest = drawn().args[:7]
    results = []
    for function in (fp8.fused_experts, compiled(fp8.fused_experts)):
        leaf = x.clone().requires_grad_()
        (out := function(leaf, *rest)).float().sum().backward()
        results.append((out, leaf.grad))
    for pair in zip(*results, strict=True):
        assert_same_bits(*pair)


@pytest.mark.accelerator
def test_a_captured_graph_follows_new_tokens_and_ids():
    case, later = drawn(routing="one expert"), drawn(routing="random")
    case(), later()
    device = torch.get_device_module(DEVICE)
    with device.graph(graph := getattr(device, f"{DEVICE.upper()}Graph")()):
        results = case()
    for index in 0, 5, 6:
        case.args[index].copy_(later.args[index])
    graph.replay()
    later.check(results)


def test_mx_weights_in_the_cubes_order_take_dot_scaled(monkeypatch):
    set_target(monkeypatch, scaled_dot=True)
    for order, is_native in ("columns", True), ("rows", False):
        case = drawn(recipe="1x32", hidden=192, intermediate=64, styles=(Style(order),) * 2)
        with fp8.record() as notes:
            case.check(case())
        assert ("dot_scaled" in notes[0].reason) == is_native
    module = fp8.nn.Experts(2, 128, 64, DEVICE, recipe="1x32")
    assert module.w13.mT.is_contiguous() and module.w2.mT.is_contiguous()
    assert module.state_dict()["w13"].is_contiguous()


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda x: x[:, 1:], "x must have shape (T, 200)"),
        (1, lambda w: w[:, :168], "w13 must have shape (E, 2I, H)"),
        (2, lambda s: s.mT, "w13_scale must be torch.float32 of shape (4, 3, 2)"),
        (5, lambda w: w[1:], "topk_weights has shape (4, 3)"),
        (6, lambda ids: ids.float(), "topk_ids must be"),
        (8, lambda _: "swiglu", "act_fn must be"),
        (9, lambda _: "static", "w13_input_scale must be given"),
    ],
)
def test_bad_input_is_refused_before_any_launch(index, change, message):
    case = drawn()
    args = [change(x) if i == index else x for i, x in enumerate(case.args)]
    assert message in refusal(case.op, *args)
