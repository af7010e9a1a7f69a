"""The gradients of `fused_experts`, and the GEMM in fp32 that serves them."""

import dataclasses
import random

import numpy as np
import pytest
import torch

import torch_fp8_ascend as fp8
from tests.comparing import assert_same_bits
from tests.devices import DEVICE, launches
from tests.inputs import BF16, E4M3, E5M2, FP32, randn
from torch_fp8_ascend import backends
from torch_fp8_ascend.runtime import experts, selector
from torch_fp8_ascend.runtime.unfused_experts import Fp32Product
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.testing import layers, oracle
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.conversions import RECIPES
from torch_fp8_ascend.testing.formats import values
from torch_fp8_ascend.testing.mixtures import Mixtures, draw_product

SMALL = Mixtures(5, 3, 4, 136, 40, dtypes=(FP32, E4M3, FP32, torch.int64))
backward = torch.ops.fp8_ascend.fused_experts_backward


def drawn(**changes):
    return dataclasses.replace(SMALL, **changes).draw(random.Random(0)).on(DEVICE)


@pytest.mark.parametrize("is_backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize(
    ("recipe", "dtype", "order"),
    [*((x, E4M3, "rows") for x in RECIPES), ("1x32", E5M2, "columns"), ("1x128", E5M2, "columns")],
)
def test_the_gemm_at_sizes_that_end_inside_a_block(recipe, dtype, order, is_backward):
    case = draw_product(recipe, dtype, Style(order, "odd"), is_backward, 131, random.Random(1))
    case = case.on(DEVICE)
    device = case.args[0].device
    layout = Recipe(recipe), dtype, order == "rows", is_backward
    work = Fp32Product(backends.target_for(device), device, *layout)
    with launches() as kernels:
        case.check([work.run(selector.select(work), *case.args)])
    assert kernels == ["experts_mm_kernel"]


def test_an_fp32_input_is_not_rounded_for_weight_only_kernels():
    case = drawn(activations="weight_only")
    with fp8.record() as notes:
        case.check(case())
    assert [x.path for x in notes] == ["torch", "triton", "triton"] and "fp32" in notes[0].reason


def test_more_pairs_than_fp32_counts_are_not_fused(monkeypatch):
    monkeypatch.setattr(experts, "_MOST_PAIRS", 14)
    case = drawn(dtypes=(BF16, E4M3, BF16, torch.int32))
    with launches() as kernels:
        case.check(case())
    assert kernels.count("experts_mm_kernel") == 2 and "dispatch_kernel" not in kernels


def gradient_of_x(grad, x, w13, s13, w2, s2, router, ids, recipe, _, activations, static, __):
    """By autograd in float64, and a bound on its error."""

    def dequantized(weight, scale):
        grid = values(scale).reshape(*(scale.shape[:2] if scale.dim() > 2 else (1, 1)), -1)
        return values(weight) * oracle.per_element(grid, recipe, weight.shape)

    def mixture(x, router, first, second, act_fn):
        chosen = (ids.cpu()[..., None] == torch.arange(len(w2))) * router[..., None]
        gate, up = torch.einsum("th,eih->tei", x, first).chunk(2, -1)
        return torch.einsum("tke,tei,ehi->th", chosen, act_fn(gate) * up, second)

    rows = values(x)
    if activations != "weight_only":
        of_inputs = {"tensorwise": "rowwise", "128x128": "1x128"}.get(recipe, recipe)
        rows = layers.quantized((rows, rows), of_inputs, static and static.item())[0]
    given = rows, values(router), dequantized(w13, s13), dequantized(w2, s2)
    exact, sizes = (
        [torch.tensor(f(y), requires_grad=True) for y in given] for f in (np.array, abs)
    )
    mixture(*exact, torch.nn.functional.silu).backward(grad.cpu().double())
    # On magnitudes, with the steepest slope, the same sums bound every term.
    mixture(*sizes, lambda gate: 1.1 * gate).backward(grad.cpu().abs().double())
    roundings = 2 * sum(w2.shape[1:]) + 16
    return exact[0].grad.numpy(), roundings * 2.0**-24 * sizes[0].grad.numpy()


def gradient_of_router(grad, *args):
    """Each pair's own result, times the gradient."""
    router, ids, grad, found = *args[5:7], values(grad), []
    for slot in range(ids.shape[1]):
        alone = torch.ones_like(router[:, :1]), ids[:, [slot]]
        value, error, _ = layers.mixture(*args[:5], *alone, *args[7:], device=torch.device("cpu"))
        found.append([(grad * value).sum(1), 2 * (abs(grad) * error).sum(1)])  # 2 orders of sums
    return np.moveaxis(found, 0, -1)


@pytest.mark.parametrize(
    ("recipe", "activations", "force"),
    [
        *((x, "dynamic", "") for x in RECIPES),
        ("rowwise", "weight_only", ""),
        ("tensorwise", "static", ""),
        ("1x32", "dynamic", "torch"),
    ],
)
def test_gradients_are_those_of_the_dequantised_mixture(monkeypatch, recipe, activations, force):
    monkeypatch.setenv("TORCH_FP8_ASCEND_FORCE", force)
    args = drawn(recipe=recipe, activations=activations).args
    x, router = (y.clone().requires_grad_() for y in (args[0], args[5]))
    options = dict(zip(("w13_input_scale", "w2_input_scale"), args[10:], strict=True))
    options |= {"recipe": recipe, "activations": activations}
    out, grad = fp8.fused_experts(x, *args[1:5], router, args[6], **options), randn(*x.shape)
    with launches() as kernels:
        out.backward(grad)
    assert kernels.count("experts_mm_kernel") == (0 if force else 3)
    for leaf, reference in (x, gradient_of_x), (router, gradient_of_router):
        right, bound = reference(grad, *args)
        assert (abs(values(leaf.grad) - right) <= bound).all()
        assert np.median(bound) < np.median(abs(right[right != 0])) / 5  # so that a fault shows


@pytest.mark.parametrize("changes", [{"tokens": 0}, {"top_k": 0}, {"routing": "other ranks"}])
def test_what_is_not_routed_has_a_gradient_of_zero(changes):
    args = drawn(**{"routing": "random"} | changes).args
    of_x, of_router = backward(torch.ones_like(args[0]), *args)
    assert_same_bits(of_x, torch.zeros_like(args[0]))
    assert_same_bits(of_router, torch.zeros_like(args[5]))


@pytest.mark.accelerator
@pytest.mark.parametrize("activations", ["dynamic", "weight_only"])
def test_a_graph_captures_both_passes_so_neither_waits_for_the_device(activations):
    case, later = (drawn(activations=activations, routing=x) for x in ("one expert", "uneven"))
    grad = randn(*case.args[0].shape)

    def both_passes(call):
        return *call(), *backward(grad, *call.args)

    both_passes(case)
    device = torch.get_device_module(DEVICE)
    with device.graph(graph := getattr(device, f"{DEVICE.upper()}Graph")()):
        results = both_passes(case)
    for index in 0, 5, 6:
        case.args[index].copy_(later.args[index])
    graph.replay()
    for pair in zip(results, both_passes(later), strict=True):
        assert_same_bits(*pair)
