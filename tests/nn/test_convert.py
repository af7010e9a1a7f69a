import copy
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import ScalingType

import torch_fp8_ascend as fp8
from tests.devices import DEVICE
from tests.inputs import BF16, E4M3, FP32
from tests.nn import expected
from tests.nn.expected import RECIPES, raw, snapshot
from tests.nn.models import K, LanguageModel, converted, float_layer, on_meta, uneven
from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.formats import values


def fp8_names(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, fp8.nn.Linear)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_weights_get_the_kernels_bits_on_the_cpu_too(recipe):
    original = float_layer()
    original.weight.data[5] = 0
    original.weight.data[6] = 448 * 2.0**-4  # a scale that is a power of two already
    exact, kernels = values(original.weight), fp8.quantize(original.weight.detach(), recipe)
    codes, grid = oracle.quantize(original.weight, recipe, E4M3)
    scales = oracle.per_element(grid, recipe, exact.shape)
    for device in {DEVICE, "cpu"}:
        layer = fp8.nn.convert(copy.deepcopy(original).to(device), recipe)
        assert [raw(layer.weight), raw(layer.weight_scale)] == [raw(x) for x in kernels]
        np.testing.assert_array_equal(
            expected.per_element(layer.weight_scale, recipe, exact.shape), scales
        )
        np.testing.assert_array_equal(values(layer.weight), codes)


@pytest.mark.parametrize("tied", [True, False])
def test_lm_head_is_left_alone(tied):
    model = LanguageModel(tied).eval()
    old_weight = weakref.ref(model.up.weight)
    assert fp8.nn.convert(model, ScalingType.BlockWise128x128) is model
    assert fp8_names(model) == ["up", "down"]
    assert (model.up.recipe, model.up.training, old_weight()) == ("128x128", False, None)
    assert (model.lm_head.weight is model.embed.weight) == tied


def test_a_head_under_another_name_is_known_by_its_tie():
    model = LanguageModel()
    model.output = model._modules.pop("lm_head")
    assert fp8_names(fp8.nn.convert(model)) == ["up", "down"]


def test_a_filter_may_take_a_tied_head_and_the_embedding_stays():
    model = LanguageModel()
    before = raw(model.embed.weight)
    fp8.nn.convert(model, filter_fn=lambda module, name: name != "up")
    assert (fp8_names(model), raw(model.embed.weight)) == (["down", "lm_head"], before)


def test_shared_layers_and_weights_stay_shared():
    first, twin = float_layer(device="cpu"), float_layer(device="cpu")
    twin.weight = first.weight
    model = fp8.nn.convert(nn.ModuleList([first, first, twin])).half().to(DEVICE)
    assert model[0] is model[1] and model[0].bias is not model[2].bias
    assert model[0].weight.dtype == E4M3 and model[0].weight.device.type == DEVICE
    assert model[0].weight.data_ptr() == model[2].weight.data_ptr()


def test_forward_hooks_carry_over():
    model = nn.Sequential(float_layer())
    model[0].register_forward_hook(lambda layer, args, out: type(layer))
    assert fp8.nn.convert(model)(uneven(2, K)) is fp8.nn.Linear


def test_pytorchs_encoder_calls_the_converted_layers():
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
    with pytest.warns(UserWarning, match="3,072 in layers.0.self_attn"):
        model = fp8.nn.convert(nn.TransformerEncoder(layer, 1).eval()).to(DEVICE)
    assert fp8_names(model) == ["layers.0.linear1", "layers.0.linear2"]
    padding = torch.tensor([[False, False, True]], device=DEVICE)
    with torch.no_grad(), fp8.record() as calls:
        model(uneven(1, 3, 32, dtype=FP32), src_key_padding_mask=padding)
    assert sum("_scaled_mm" in call.op for call in calls) == 2


def test_calibration_covers_every_batch():
    def calibrate(layer):
        for largest in 3, -7, 5:
            layer(torch.linspace(0, largest, K).to(DEVICE, BF16))

    layer = fp8.nn.convert(float_layer(), activations="static", calibrate=calibrate)
    assert layer.input_scale.tolist() == [[7 / 448]]
    assert not layer._forward_pre_hooks


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "1x16"}, "recipe must be .* but got '1x16'"),
        ({"activations": "none"}, "activations must be .* but got 'none'"),
        ({"activations": "static"}, "needs calibrate"),
        ({"calibrate": print}, "calibrate is for activations='static'"),
        (
            {
                "activations": "static",
                "calibrate": lambda model: model.up(torch.ones(K, dtype=BF16)),
            },
            "'down' no input",
        ),
        (
            {
                "activations": "static",
                "calibrate": lambda model: model.up(torch.ones(K, dtype=BF16) / 0),
            },
            "'up' .* is inf",
        ),
    ],
)
def test_a_refusal_leaves_the_model_as_it_was(options, message):
    model = LanguageModel()
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        fp8.nn.convert(model, **options)
    assert snapshot(model) == before and not model.up._forward_pre_hooks


def test_a_float64_layer_is_named_before_any_other_changes():
    model = LanguageModel()
    model.down.double()
    with pytest.raises(ValueError, match=r"the weight of 'down' must be .* but got torch.float64"):
        fp8.nn.convert(model)
    assert not fp8_names(model)


def test_converting_twice_warns_and_changes_nothing():
    model = converted(LanguageModel())
    before = snapshot(model)
    with pytest.warns(UserWarning, match="no torch.nn.Linear"):
        fp8.nn.convert(model, "tensorwise")
    assert snapshot(model) == before


def test_a_meta_model_stays_there():
    model = fp8.nn.convert(on_meta(), "1x32", activations="static")
    assert fp8_names(model) == ["up", "down"] and all(x.is_meta for x in model.buffers())
