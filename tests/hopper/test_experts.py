"""Hopper's own routing and scheduler of a mixture of experts. The interpreter runs them too."""

import math
from dataclasses import replace

import pytest

from tests.devices import DEVICE, launches, set_target
from tests.inputs import rng
from torch_fp8_ascend.backends.hopper import experts_builder
from torch_fp8_ascend.backends.hopper.target import hopper
from torch_fp8_ascend.testing.mixtures import Mixtures

SMALL = Mixtures(tokens=5, top_k=3, experts=5, hidden=256, intermediate=128)
FOUR = ["dispatch_kernel", "experts_mm_kernel", "experts_mm_kernel", "combine_kernel"]


def kernels_of(monkeypatch, mixture, **facts):
    set_target(monkeypatch, hopper(132), **facts)
    case = mixture.draw(rng(), "coarse").on(DEVICE)
    with launches() as kernels:
        case.check(case())
    return kernels


@pytest.mark.parametrize("routing", ["random", "one expert", "other ranks"])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_any_routing_whoever_sorts_the_ids(monkeypatch, routing, is_sorted):
    monkeypatch.setattr(experts_builder, "_MOST_UNSORTED_PAIRS", 0 if is_sorted else 4096)
    for name in "_COMPARED", "_SORTED_AT_A_TIME":
        monkeypatch.setattr(experts_builder, name, 16)
    kernels = kernels_of(monkeypatch, replace(SMALL, tokens=7, routing=routing))
    assert kernels == ["sort_kernel"] * is_sorted + FOUR


@pytest.mark.parametrize(
    ("recipe", "activations", "tokens"),
    [
        ("128x128", "dynamic", 70),
        ("128x128", "weight_only", 5),
        ("rowwise", "dynamic", 5),
        ("tensorwise", "static", 70),
        ("1x32", "dynamic", 5),
        ("1x32", "static", 5),
        ("1x32", "weight_only", 5),
    ],
)
def test_aligned_weights_take_hoppers_own_loops(monkeypatch, recipe, activations, tokens):
    sizes = {
        "tokens": tokens,
        "top_k": 2,
        "experts": 2,
        "intermediate": 144 if "128" in recipe else 128,
    }
    mixture = replace(SMALL, recipe=recipe, activations=activations, **sizes)
    kernels = kernels_of(monkeypatch, mixture, cores=2)
    assert kernels[:2] + kernels[-2:] == FOUR


@pytest.mark.parametrize("activations", ["dynamic", "static", "weight_only"])
@pytest.mark.parametrize("launch_cost", [-math.inf, math.inf])
def test_a_decode_activates_apart_where_a_launch_costs_less_than_idle_cores(
    monkeypatch, activations, launch_cost
):
    mixture = replace(SMALL, tokens=2, intermediate=144, activations=activations)
    kernels = kernels_of(monkeypatch, mixture, launch_cost=launch_cost)
    assert kernels == FOUR[:2] + ["activate_kernel"] * (launch_cost < 0) + FOUR[2:]
