"""An MX layer keeps its weight in the order that the chip reads, and saves it row by row."""

import copy

import pytest
import torch
from safetensors.torch import save_file

import torch_fp8_ascend as fp8
from tests.devices import DEVICE, set_target
from tests.inputs import BF16, randn
from tests.nn import expected
from torch_fp8_ascend.backends.ascend.target import ascend_950
from torch_fp8_ascend.testing.formats import assert_matches

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="tests/hopper runs these kernels")
K, N = 192, 24
BY_ROW, BY_COLUMN = (K, 1), (1, N)


@pytest.fixture(autouse=True)
def on_a_950(monkeypatch):
    set_target(monkeypatch, ascend_950(2), self_check=False)


def wide(count=1):
    layers = (torch.nn.Linear(K, N, dtype=BF16, device=DEVICE) for _ in range(count))
    return torch.nn.Sequential(*layers)


def test_a_layer_is_laid_out_once_and_takes_the_native_path():
    layer, x = fp8.nn.convert(wide(), recipe="1x32")[0], randn(5, K, dtype=BF16)
    address = layer.weight.data_ptr()
    with fp8.record() as notes:
        assert_matches(layer.to(DEVICE)(x), expected.of_layer(layer, x))
    assert "summed in UB" in notes[-1].reason
    assert (layer.weight.stride(), layer.weight.data_ptr()) == (BY_COLUMN, address)
    assert copy.deepcopy(layer).weight.stride() == BY_COLUMN


@pytest.mark.parametrize("scheme", [("rowwise", "dynamic"), ("1x32", "weight_only")])
def test_other_layers_stay_row_major(scheme):
    layer = fp8.nn.Linear(K, N, device=DEVICE, recipe=scheme[0], activations=scheme[1])
    assert layer.weight.stride() == BY_ROW


def test_a_move_to_another_chip_restores_the_rows_and_keeps_ties(monkeypatch):
    model = wide(2)
    model[1].weight = model[0].weight
    before = expected.snapshot(fp8.nn.convert(model, recipe="1x32"))
    assert model[0].weight is model[1].weight and model[0].weight.stride() == BY_COLUMN
    set_target(monkeypatch, scaled_dot=False)
    assert expected.snapshot(model.to(DEVICE)) == before
    assert model[0].weight is model[1].weight and model[0].weight.stride() == BY_ROW


@pytest.mark.parametrize("how", ["copy", "assign", "file"])
def test_the_saved_format_is_unchanged(tmp_path, how):
    model = fp8.nn.convert(wide(), recipe="1x32")
    saved = model.state_dict()
    if how == "file":
        save_file({name: x.cpu() for name, x in saved.items()}, tmp_path / "model.safetensors")
        loaded = fp8.nn.load_checkpoint(wide(), tmp_path / "model.safetensors")
    else:
        loaded = torch.nn.Sequential(fp8.nn.Linear(K, N, True, DEVICE, BF16, recipe="1x32"))
        loaded.load_state_dict(saved, assign=how == "assign")
    assert (saved["0.weight"].stride(), loaded[0].weight.stride()) == (BY_ROW, BY_COLUMN)
    assert expected.raw(loaded[0].weight) == expected.raw(saved["0.weight"])
    assert expected.snapshot(loaded) == expected.snapshot(model)


def test_an_e5m2_weight_is_saved_as_e5m2(tmp_path):
    weight, scale = fp8.quantize(randn(N, K, dtype=BF16), "1x32", torch.float8_e5m2)
    state = fp8.nn.convert(wide(), recipe="1x32").state_dict()
    state |= {"0.weight": weight, "0.weight_scale": scale}
    save_file({name: x.cpu() for name, x in state.items()}, tmp_path / "model.safetensors")
    loaded = fp8.nn.load_checkpoint(wide(), tmp_path)
    assert loaded[0].weight.stride() == BY_COLUMN
    assert expected.raw(loaded.state_dict()["0.weight"]) == expected.raw(weight)
