"""A converted model's `save_pretrained`, opened by us and by transformers alone."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import torch_fp8_ascend as fp8
from tests.devices import DEVICE
from tests.nn import loaded
from tests.nn.expected import snapshot
from tests.nn.models import on_meta
from tests.nn.published import publish, tensors_in, tiny
from tests.processes import output_of
from torch_fp8_ascend.testing.conversions import RECIPES

pytestmark = pytest.mark.host
SCHEMES = [
    *((recipe, "dynamic") for recipe in RECIPES),
    ("tensorwise", "static"),
    ("rowwise", "weight_only"),
]


def converted(model_type, recipe="rowwise", activations="dynamic"):
    calibrate = (lambda model: model(loaded.TOKENS)) if activations == "static" else None
    return fp8.nn.convert(tiny(model_type), recipe, activations=activations, calibrate=calibrate)


def method_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]


@pytest.mark.parametrize("scheme", SCHEMES, ids="-".join)
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe", "gpt_neox", "llava"])
def test_we_open_it_with_the_same_weights(tmp_path, model_type, scheme):
    if model_type == "llava" and (scheme[1] == "static" or scheme[0] == "1x128"):
        scheme = "rowwise", "dynamic"  # text does not calibrate its vision tower, which is narrow
    (model := converted(model_type, *scheme)).save_pretrained(tmp_path)
    fp8.integrate("transformers")
    for opened in (
        fp8.nn.load_checkpoint(on_meta(lambda: tiny(model_type)), tmp_path),
        type(model).from_pretrained(tmp_path, device_map=DEVICE),
    ):
        loaded.assert_same_weights(opened, model)
        assert {activations for _, activations in loaded.schemes(opened)} == {scheme[1]}
    assert not any(key.endswith("fp8_format") for key in tensors_in(tmp_path))
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("scheme", SCHEMES, ids="-".join)
def test_load_state_dict_opens_it_into_a_model_converted_alike(tmp_path, scheme):
    (model := converted("qwen3", *scheme)).save_pretrained(tmp_path)
    report = (other := converted("qwen3", *scheme)).load_state_dict(tensors_in(tmp_path), False)
    assert report.missing_keys == ["lm_head.weight"] and not report.unexpected_keys
    assert snapshot(other) == snapshot(model)


def test_transformers_opens_it_without_this_package(tmp_path):
    cases = [("qwen3", recipe) for recipe in RECIPES] + [("qwen3_moe", "128x128")]
    models = [converted(*case, "dynamic" if "128x128" in case else "weight_only") for case in cases]
    models.append(converted("gpt2", "rowwise", "weight_only"))
    for number, model in enumerate(models[:-1]):
        model.save_pretrained(tmp_path / str(number))
    with pytest.warns(UserWarning, match="only torch_fp8_ascend can open .* a Conv1D"):
        models[-1].save_pretrained(tmp_path / "own")
    script = f"""
        import sys, torch
        from transformers import AutoModelForCausalLM
        load, tokens = AutoModelForCausalLM.from_pretrained, torch.tensor({loaded.TOKENS.tolist()})
        torch.save([load(str(x))(tokens).logits for x in range({len(cases)})], "logits.pt")
        assert "torch_fp8_ascend" not in sys.modules
        try:
            load("own")
        except ValueError as error:
            print(error)
    """
    assert "torch_fp8_ascend" in output_of(script, tmp_path, on_double=False)
    assert {method_in(tmp_path / str(x)) for x in range(len(cases))} == {
        "fp8",
        "compressed-tensors",
    }
    for case, model, got in zip(cases, models, torch.load(tmp_path / "logits.pt"), strict=False):
        wide = tiny(case[0], torch.float32)
        wide.load_state_dict({k: torch.from_numpy(x) for k, x in loaded.weights_of(model).items()})
        right = loaded.logits(wide)
        assert (got - right).norm() / right.norm() < 0.02, case  # they compute in bf16
    fp8.integrate("transformers")
    loaded.assert_same_weights(AutoModelForCausalLM.from_pretrained(tmp_path / "own"), models[-1])


def test_a_published_mixture_is_saved_with_the_files_own_bits(tmp_path):
    publish(tiny("deepseek_v3", q_lora_rank=128), tmp_path / "in", "fbgemm")
    fp8.integrate("transformers")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "in", device_map=DEVICE)
    model.save_pretrained(tmp_path / "out")
    before, after = tensors_in(tmp_path / "in"), tensors_in(tmp_path / "out")
    assert before.keys() == after.keys()
    assert all(
        torch.equal(x.view(torch.uint8), after[k].view(torch.uint8)) for k, x in before.items()
    )
