"""What users store. Format version 1 must open in every release."""

import json
import struct

import pytest
import torch
from safetensors.torch import load_file, save_file, save_model

import torch_fp8_ascend as fp8
from tests.devices import DEVICE
from tests.inputs import BF16
from tests.nn.expected import ACTIVATIONS, RECIPES, snapshot
from tests.nn.models import K, LanguageModel, N, converted, float_layer, fp8_layer, on_meta, uneven


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_round_trip(tmp_path, recipe, activations):
    saved, path = fp8_layer(recipe, activations), tmp_path / "layer.safetensors"
    save_file(saved.state_dict(), path)
    blank = fp8.nn.Linear(K, N, device=DEVICE, dtype=BF16, recipe=recipe, activations=activations)
    blank.load_state_dict(load_file(path))
    rebuilt = fp8.nn.load_checkpoint(float_layer(), path)
    assert snapshot(blank) == snapshot(rebuilt) == snapshot(saved)
    assert rebuilt.weight.device.type == DEVICE


def test_a_meta_model_takes_the_tensors_or_copies_them():
    saved = converted(LanguageModel(), "1x32", "static", torch.arange(40))
    assigned, copied = (fp8.nn.convert(on_meta(), "1x32", activations="static") for _ in range(2))
    assigned.load_state_dict(saved.state_dict(), assign=True)
    copied.to_empty(device=DEVICE).load_state_dict(saved.state_dict())
    assert snapshot(assigned) == snapshot(copied) == snapshot(saved)


def test_tied_layers_come_back_tied_with_their_own_input_scales(tmp_path):
    def twins():
        model = torch.nn.Sequential(*(torch.nn.Linear(K, K, dtype=BF16) for _ in range(2)))
        model[1].weight = model[0].weight
        return model

    saved = converted(twins(), "rowwise", "static", uneven(4, K, device="cpu"))
    save_model(saved, tmp_path / "model.safetensors")
    loaded = fp8.nn.load_checkpoint(on_meta(twins), tmp_path)
    assert snapshot(loaded) == snapshot(saved) and loaded[0].weight is loaded[1].weight
    assert loaded[0].input_scale != loaded[1].input_scale


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (
            lambda: float_layer().state_dict(),
            "weight must be torch.float8_e4m3fn .* but got torch.bfloat16",
        ),
        (
            lambda: fp8_layer("rowwise", "weight_only").state_dict(),
            "saved with .*'weight_only', but the layer has .*'dynamic'",
        ),
        (
            lambda: fp8_layer().state_dict() | {"fp8_format": torch.tensor([2, 1, 0, 5])},
            "format version 2.*upgrade",
        ),
        (
            lambda: fp8_layer().state_dict() | {"fp8_format": torch.tensor([1, 9, 0])},
            r"holds \[1, 9, 0\]",
        ),
    ],
)
def test_another_layers_state_is_refused_whole(state, message):
    layer = fp8_layer()
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state(), strict=False)
    assert snapshot(layer) == before


def test_an_odd_number_of_mx_scales_is_padded_as_quantize_pads_it(tmp_path):
    saved, blank = fp8_layer("1x32", device="cpu"), fp8_layer("1x32")
    codes = saved.weight_scale.view(torch.uint8).flatten(1)[:, :7].contiguous()
    state = {"weight": saved.weight, "weight_scale": codes, "bias": saved.bias.detach()}
    save_file(state, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "mxfp8"}}')
    blank.load_state_dict(state)
    rebuilt = fp8.nn.load_checkpoint(float_layer(), tmp_path)
    assert snapshot(blank) == snapshot(rebuilt) == snapshot(saved)


def test_a_weight_that_the_callers_hook_renames_is_checked_like_any_other():
    def rename(module, state, prefix, *_):
        state["weight"] = state.pop("kernel")

    saved, layer = fp8_layer(), fp8_layer()
    layer.register_load_state_dict_pre_hook(rename)
    state = saved.state_dict()
    state["kernel"] = state.pop("weight")
    layer.load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"weight must be torch.float8_e4m3fn"):
        layer.load_state_dict(state | {"kernel": uneven(N, K)})
    assert snapshot(layer) == snapshot(saved)


def test_missing_and_unexpected_keys_are_reported():
    state = fp8_layer().state_dict() | {"extra": torch.ones(1)}
    del state["weight_scale"], state["fp8_format"]
    report = fp8_layer().load_state_dict(state, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (
        ["weight_scale", "fp8_format"],
        ["extra"],
    )


# Never change these. Each layer is 2 x 2, with the weights [[1, 2], [-3, 4]] and the bias [1, -1].
VERSION_1 = {
    "tensorwise": (0, "F32", [1, 1], struct.pack("<f", 0.5), [5.375, 3.375]),
    "rowwise": (1, "F32", [2, 1], struct.pack("<2f", 0.5, 2), [5.375, 16.5]),
    "1x128": (2, "F32", [2, 1], struct.pack("<2f", 2, 0.5), [18.5, 3.375]),
    "128x128": (3, "F32", [1, 1], struct.pack("<f", 2), [18.5, 16.5]),
    "1x32": (4, "F8_E8M0", [2, 1, 2], bytes([126, 0, 128, 0]), [5.375, 16.5]),
}


@pytest.mark.parametrize(
    ("code", "activations"), [(0, "dynamic"), (1, "static"), (2, "weight_only")]
)
@pytest.mark.parametrize("recipe", VERSION_1)
def test_version_1_opens(tmp_path, recipe, code, activations):
    recipe_code, scale_dtype, scale_shape, scale, answer = VERSION_1[recipe]
    tensors = {
        "fp8_format": ("I32", [3], struct.pack("<3i", 1, recipe_code, code)),
        "bias": ("F32", [2], struct.pack("<2f", 1, -1)),
        "weight": ("F8_E4M3", [2, 2], bytes([0x38, 0x40, 0xC4, 0x48])),
        "weight_scale": (scale_dtype, scale_shape, scale),
    }
    if activations == "static":
        tensors["input_scale"] = "F32", [1, 1], struct.pack("<f", 0.25)
    header, body = {}, b""
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [len(body), len(body + data)],
        }
        body += data
    text, path = json.dumps(header).encode(), tmp_path / "1.safetensors"
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)

    layer = fp8.nn.load_checkpoint(torch.nn.Linear(2, 2, device=DEVICE), path)
    assert (layer.recipe, layer.activations) == (recipe, activations)
    assert layer(torch.tensor([1.75, 3.5]).to(DEVICE, BF16)).tolist() == answer


@pytest.mark.double
def test_a_device_that_cannot_copy_fp8(tmp_path, monkeypatch):
    monkeypatch.setattr("npu_double.faults", {"no-fp8-ops"})
    saved = fp8_layer("1x32", "static", device="cpu")
    save_file(saved.state_dict(), tmp_path / "layer.safetensors")
    loaded = fp8.nn.load_checkpoint(float_layer(), tmp_path)
    copied = fp8.nn.Linear(K, N, dtype=BF16, recipe="1x32", activations="static").to(DEVICE)
    copied.load_state_dict(loaded.state_dict())
    assert snapshot(copied.cpu()) == snapshot(saved)
