"""`convert` on transformers' models. tests/nn/architectures.py checks every architecture."""

import contextlib
import copy
import weakref

import numpy as np
import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from safetensors.torch import save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import torch_fp8_ascend as fp8
from tests.devices import DEVICE
from tests.inputs import BF16, E4M3
from tests.nn import expected
from tests.nn.architectures import converted, distance, inputs_for, run, tiny
from tests.nn.expected import RECIPES, raw, snapshot
from tests.nn.models import K, N, float_layer, uneven
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import assert_matches, values


def count(model, kind):
    return sum(isinstance(module, kind) for module in model.modules())


@pytest.mark.parametrize(
    ("model_type", "layers", "experts", "warning"),
    [
        ("gpt2", 8, 0, None),
        ("falcon", 8, 0, None),
        ("bloom", 8, 0, None),
        ("qwen3_moe", 8, 2, None),
        ("t5", 28, 0, "12,288 in encoder.block.0.layer.1.DenseReluDense.wo and 3 more, because the model's own code reads"),
        ("gpt_oss", 8, 0, "in model.layers.0.mlp.experts and 1 more, because the experts have biases"),
        ("llama4_text", 14, 0, "left 73,728 of 124,928 weights (59%)"),
    ],
)  # fmt: skip
def test_a_model_gives_its_logits_or_says_what_stayed_wide(model_type, layers, experts, warning):
    """The weights are exact in FP8, so only fp32's rounding may differ."""
    wide = tiny(model_type)
    inputs = inputs_for(wide)
    model, said = converted(wide, "tensorwise", activations="weight_only")
    assert (count(model, fp8.nn.Linear), count(model, fp8.nn.Experts)) == (layers, experts)
    assert [warning in text for text in said] == [True] * bool(warning)
    with fp8.record() as calls:
        got = run(model.to(DEVICE), inputs)
    torch.testing.assert_close(got, run(wide, inputs), rtol=1e-4, atol=1e-4)
    assert sum("fused_experts" in call.op for call in calls) >= experts


@pytest.mark.parametrize("model_type", ["qwen3_moe", "t5"])
def test_a_model_generates_with_fp8_activations(model_type):
    wide = tiny(model_type).bfloat16()
    inputs, model = inputs_for(wide), converted(wide)[0].to(DEVICE)
    with fp8.record() as calls:
        got = run(model, inputs, generate=model_type == "qwen3_moe")
    # Each GEMM adds 4% of noise, and a wrong layer would give an error near 1.
    assert 0.01 < distance(got, run(wide, inputs)) < 0.15
    assert {call.path for call in calls if "_scaled_mm" in call.op} == {"triton"}


def test_a_filter_for_linear_layers_is_shown_one_for_conv1d_and_for_experts():
    model = nn.ModuleDict({"conv": Conv1D(24, 40), "experts": wide_experts()})
    shown = {}

    def filter_fn(module, name):
        shown[name] = type(module), module.in_features, module.out_features, module.bias is None
        return module.in_features == 40

    fp8.nn.convert(model, filter_fn=filter_fn)
    assert shown == {"conv": (nn.Linear, 40, 24, False), "experts": (nn.Linear, 64, 48, True)}
    assert (count(model, fp8.nn.Linear), count(model, fp8.nn.Experts)) == (1, 0)


def test_a_filter_cannot_take_a_layer_whose_weight_is_read():
    model, said = converted(tiny("t5"), filter_fn=lambda module, name: name.endswith(".wo"))
    assert count(model, fp8.nn.Linear) == 0 and "(100%)" in said[0]


def wide_experts(transposed=False):
    experts = tiny("qwen3_moe").model.layers[0].mlp.experts
    experts.is_transposed = transposed
    for parameter in experts.parameters():
        weight = uneven(*parameter.shape, device="cpu") * torch.arange(1, 5)[:, None, None] / 16
        parameter.data = weight.mT.contiguous() if transposed else weight
    return experts


@pytest.mark.parametrize("recipe", RECIPES)
def test_experts_get_the_same_bits_on_every_device(recipe):
    transposed = recipe in ("tensorwise", "1x32")
    wide = wide_experts(transposed)
    on_host, on_device = (
        fp8.nn.convert(copy.deepcopy(wide).to(x), recipe) for x in ("cpu", DEVICE)
    )
    assert snapshot(on_host) == snapshot(on_device) and on_host.w13.is_contiguous()
    stack = wide.down_proj.mT if transposed else wide.down_proj
    matrices = [stack.flatten(0, 1)] if recipe == "tensorwise" else stack
    codes = np.concatenate([oracle.quantize(matrix, recipe, E4M3)[0] for matrix in matrices])
    np.testing.assert_array_equal(values(on_host.w2.flatten(0, 1)), codes)
    assert raw(on_host.w2_scale) == raw(fp8.quantize(stack.detach().to(DEVICE), recipe)[1])


def test_wide_experts_are_freed():
    model = nn.Sequential(wide_experts())
    old = weakref.ref(model[0].gate_up_proj)
    assert not list(fp8.nn.convert(model).parameters()) and old() is None


def test_calibration_of_experts_covers_what_each_token_was_routed_to():
    wide, x = wide_experts().float(), uneven(3, 64, dtype=torch.float32, device="cpu")
    ids = torch.tensor([[3, 1], [0, 1], [0, 1]])  # the largest token misses the largest expert
    gate, up = torch.einsum("th,tkih->tki", x.double(), wide.gate_up_proj.double()[ids]).chunk(2, 2)
    largest = [x.abs().max().item(), (gate * gate.sigmoid() * up).abs().max().item()]
    new = fp8.nn.convert(
        wide, activations="static", calibrate=lambda m: m(x, ids, torch.ones(3, 2))
    )
    scales = [448 * new.w13_input_scale.item(), 448 * new.w2_input_scale.item()]
    assert scales == pytest.approx(largest, rel=1e-5)


def test_experts_whose_gate_clamps_stay_wide():
    wide = wide_experts()
    wide._apply_gate = lambda x: (
        nn.functional.silu(x.chunk(2, -1)[0].clamp(max=7)) * x.chunk(2, -1)[1]
    )
    model, said = converted(wide)
    assert count(model, fp8.nn.Experts) == 0 and "not a plain SiLU" in said[0]


def test_a_mixture_saved_with_wide_experts_loads_into_a_converted_one():
    wide = tiny("qwen3_moe")
    saved = converted(wide, filter_fn=lambda module, name: name.endswith("_proj"))[0].state_dict()
    assert "model.layers.0.mlp.experts.gate_up_proj" in saved
    model = converted(tiny("qwen3_moe"))[0]
    model.load_state_dict(saved)
    assert snapshot(model) == snapshot(converted(wide)[0])


def test_transposed_experts_still_take_wide_ones_after_load_checkpoint(tmp_path):
    wide = nn.Sequential(wide_experts(transposed=True))
    model = fp8.nn.convert(nn.Sequential(wide_experts(transposed=True)))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    fp8.nn.load_checkpoint(model, tmp_path).load_state_dict(wide.state_dict())
    assert snapshot(model) == snapshot(fp8.nn.convert(wide))


@pytest.mark.parametrize("is_fp8", [False, True])
def test_a_square_conv1d_is_never_loaded_the_wrong_way_round(tmp_path, is_fp8):
    weight = torch.randn(24, 24).to(E4M3)
    state = {"weight": weight.float(), "bias": torch.zeros(24)}
    if is_fp8:
        state |= {"weight": weight, "weight_scale": torch.ones(1)}
    save_file(state, tmp_path / "model.safetensors")
    layer = fp8.nn.convert(Conv1D(24, 24), "tensorwise")
    before = snapshot(layer)
    with pytest.raises(ValueError, match="weight is stored as a Conv1D holds it"):
        fp8.nn.load_checkpoint(layer, tmp_path)
    if is_fp8:
        with pytest.raises(RuntimeError, match="as a Conv1D holds it"):
            layer.load_state_dict(state)
    assert snapshot(layer) == before
    with pytest.warns(UserWarning, match="expanded") if is_fp8 else contextlib.nullcontext():
        unconverted = fp8.nn.load_checkpoint(Conv1D(24, 24), tmp_path)
    assert torch.equal(unconverted(torch.eye(24)), weight.float())


def test_a_mixture_on_the_meta_device_stays_there():
    model = fp8.nn.convert(tiny("qwen3_moe").to("meta"), "tensorwise", activations="static")
    assert count(model, fp8.nn.Experts) == 2 and all(x.is_meta for x in model.buffers())


def test_accelerate_still_brings_a_layer_its_input():
    model = nn.Sequential(float_layer(), nn.Linear(N, K, dtype=BF16))
    add_hook_to_module(model[0], AlignDevicesHook(DEVICE))
    add_hook_to_module(model[1], AlignDevicesHook(DEVICE, offload=True))
    with pytest.warns(UserWarning, match="in 1, because accelerate has offloaded"):
        fp8.nn.convert(model)
    x = uneven(2, K, device="cpu")
    assert model[0]._hf_hook.execution_device == DEVICE and model(x).shape == x.shape
    assert_matches(model[0](x), expected.of_layer(model[0], x.to(DEVICE)))
