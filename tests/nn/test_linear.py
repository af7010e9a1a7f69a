import copy

import pytest
import torch

import torch_fp8_ascend as fp8
from tests.compiling import compiled, run_compiled
from tests.devices import DEVICE, launches
from tests.inputs import BF16, FP16, FP32
from tests.nn import expected
from tests.nn.expected import ACTIVATIONS, RECIPES, raw, snapshot
from tests.nn.models import K, N, fp8_layer, uneven
from torch_fp8_ascend.testing.formats import Expected, assert_matches, values


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_scheme(recipe, activations):
    layer = fp8_layer(recipe, activations)
    x = uneven(2, 9, K) * 2  # beyond what calibration saw, so a static cast must saturate
    with fp8.record() as calls, launches() as kernels:
        out = layer(x)
    assert_matches(out, expected.of_layer(layer, x))
    assert kernels and {call.path for call in calls} == {"triton"}


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [FP16, FP32])
def test_the_output_has_the_inputs_dtype(dtype, activations):
    layer, x = fp8_layer("128x128", activations, dtype=dtype), uneven(3, K, dtype=dtype)
    assert_matches(layer(x), expected.of_layer(layer, x))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_a_vector_and_an_empty_batch(recipe, activations):
    layer, x = fp8_layer(recipe, activations, bias=False), uneven(K, 2)[:, 0]
    assert_matches(layer(x), expected.of_layer(layer, x))
    assert layer(x.new_empty(2, 0, K)).shape == (2, 0, N)


@pytest.mark.parametrize(("n", "k"), [(8, 24), (136, 24), (8, 136), (1, 136)])
@pytest.mark.parametrize("recipe", ["128x128", "1x128", "1x32"])
def test_layers_smaller_than_a_block(recipe, n, k):
    layer = fp8.nn.convert(torch.nn.Linear(k, n, device=DEVICE, dtype=BF16), recipe)
    for x in uneven(1, k), uneven(3, k):
        assert_matches(layer(x), expected.of_layer(layer, x))


@pytest.mark.parametrize(
    ("recipe", "activations", "mode"),
    [(recipe, ACTIVATIONS[i % 3], "eager") for i, recipe in enumerate(RECIPES)]
    + [("rowwise", "dynamic", "compiled"), ("128x128", "weight_only", "compiled")],
)
def test_the_input_and_the_bias_get_their_gradients(recipe, activations, mode):
    layer = fp8_layer(recipe, activations)
    x, upstream = uneven(2, 5, K).requires_grad_(), uneven(2, 5, N)

    def residual(x):
        return layer(x).mul_(2), x * 1

    outputs = (compiled(residual) if mode == "compiled" else residual)(x)
    torch.autograd.backward(outputs, (upstream, torch.ones_like(x)))
    weight = values(layer.weight) * expected.per_element(layer.weight_scale, recipe, (N, K))
    grad = 2 * values(upstream)
    # The weight and the product are each rounded to bf16.
    error = (2 * 2**-8 + N * 2**-23) * (abs(grad) @ abs(weight))
    assert_matches(x.grad, Expected(grad @ weight + 1, error, BF16))
    assert_matches(
        layer.bias.grad, Expected(grad.sum((0, 1)), 2**-20 * abs(grad).sum((0, 1)), BF16)
    )
    assert not layer.weight.requires_grad and list(layer.parameters()) == [layer.bias]


def test_a_layer_made_in_inference_mode_runs_outside_it():
    with torch.inference_mode():
        layer = fp8_layer()
    x = uneven(3, K)
    assert_matches(layer(x), expected.of_layer(layer, x))


def test_bad_input_is_refused_before_any_launch():
    layer = fp8_layer()
    with launches() as kernels:
        with pytest.raises(ValueError, match=r"shape \(..., 200\), but got \(2, 100\)"):
            layer(uneven(2, K // 2))
        with pytest.raises(ValueError, match=r"x must be .* but got torch.int64"):
            layer(torch.ones(2, K, dtype=torch.int64, device=DEVICE))
    assert not kernels


CHANGES = {
    "half": lambda layer: layer.half(),
    "float": lambda layer: layer.float(),
    "to": lambda layer: layer.to(DEVICE, FP16),
    "type": lambda layer: layer.cpu().type(FP16).to(DEVICE),
    "round trip": lambda layer: layer.to("cpu", FP32).bfloat16().to(DEVICE),
    "parent": lambda layer: torch.nn.Sequential(layer).half()[0],
    "deepcopy": copy.deepcopy,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("recipe", ["rowwise", "1x32"])
def test_moves_and_casts_change_only_the_bias(recipe, change):
    layer = fp8_layer(recipe, "static")
    before, bias = snapshot(layer), layer.bias.detach().clone()
    layer = CHANGES[change](layer)
    assert layer.bias.dtype == {"float": FP32, "round trip": BF16, "deepcopy": BF16}.get(
        change, FP16
    )
    assert snapshot(layer) == before | {"bias": raw(bias.to(layer.bias.dtype))}
    assert {tensor.device.type for tensor in layer.buffers()} == {DEVICE}


@pytest.mark.parametrize(
    ("recipe", "activations", "m", "kernels"),
    [
        ("rowwise", "dynamic", 4, 1),
        ("tensorwise", "dynamic", 40, 2),
        ("rowwise", "static", 4, 1),
        ("128x128", "dynamic", 40, 2),
        ("128x128", "static", 40, 2),
        ("1x32", "dynamic", 40, 2),
        ("rowwise", "weight_only", 4, 2),
    ],
)
def test_compiles_whole_into_fused_kernels(recipe, activations, m, kernels):
    layer, x = fp8_layer(recipe, activations), uneven(2, m // 2, K)
    with torch.no_grad():
        out, kinds = run_compiled(torch.nn.Sequential(layer, torch.nn.ReLU()), x)
    value, error, dtype = expected.of_layer(layer, x)
    assert_matches(out, expected.Expected(value.clip(0), error, dtype))
    assert 0 < len(kinds) <= kernels, kinds
    assert activations == "weight_only" or kinds[-1] == "template"


def test_compiles_with_a_dynamic_batch():
    layer = fp8_layer("1x32", "static")
    optimised = compiled(layer, dynamic=True)
    for x in uneven(20, K), uneven(33, K):
        assert_matches(optimised(x), expected.of_layer(layer, x))
