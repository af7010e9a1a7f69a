"""LoRA on a converted model. Its weights are exact in FP8, so the wide model is the reference."""

import copy

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

import torch_fp8_ascend as fp8
from tests.devices import DEVICE
from tests.nn.architectures import converted, inputs_for, run, tiny
from tests.nn.expected import snapshot
from tests.nn.models import K, fp8_layer, uneven
from tests.processes import ROOT, output_of

EXACT = {"recipe": "tensorwise", "activations": "weight_only"}


def adapter_gradients(model, tokens):
    model(input_ids=tokens, labels=tokens).loss.backward()
    return {name: x.grad.cpu() for name, x in model.named_parameters() if x.requires_grad}


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("model_type", "targets", "count"),
    [("gpt2", "all-linear", 16), ("qwen3_moe", ["q_proj", "v_proj"], 8)],
)
def test_an_adapter_has_the_wide_models_gradients_and_file(tmp_path, model_type, targets, count):
    wide = tiny(model_type)
    inputs, config = inputs_for(wide), LoraConfig(target_modules=targets, init_lora_weights=False)
    model = get_peft_model(converted(wide, **EXACT)[0].to(DEVICE), config)
    model.save_pretrained(tmp_path)
    assert len(load_file(tmp_path / "adapter_model.safetensors")) == count
    wide = PeftModel.from_pretrained(wide, tmp_path, torch_device="cpu", is_trainable=True).eval()
    got = adapter_gradients(model, inputs["input_ids"].to(DEVICE))
    assert len(got) == count and all(x.dtype == torch.float32 and x.any() for x in got.values())
    right = adapter_gradients(wide, inputs["input_ids"])
    torch.testing.assert_close(got, right, rtol=1e-3, atol=1e-5)


def test_an_adapter_of_the_wide_model_loads_onto_the_converted_one(tmp_path):
    wide = tiny("llama")
    inputs, model = inputs_for(wide), converted(wide, **EXACT)[0].to(DEVICE)
    plain, wide = run(wide, inputs), get_peft_model(wide, LoraConfig(init_lora_weights=False))
    wide.save_pretrained(tmp_path)
    got = run(PeftModel.from_pretrained(model, tmp_path), inputs)
    torch.testing.assert_close(got, run(wide, inputs), rtol=1e-4, atol=1e-4)
    assert (got - plain).abs().max() > 0.01


def adapted_layer(**options):
    config = LoraConfig(target_modules=["0"], **options)
    return get_peft_model(torch.nn.Sequential(fp8_layer("128x128")), config)


def test_training_lowers_the_loss_and_leaves_the_fp8_bits():
    model, x = adapted_layer(), uneven(8, K)
    base = model.base_model.model[0].base_layer
    before, optimizer, losses = snapshot(base), torch.optim.Adam(model.parameters(), 0.01), []
    with fp8.record() as calls:
        for _ in range(8):
            losses.append(model(x).float().square().mean())
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1] < 0.8 * losses[0] and snapshot(base) == before
    assert [call.path for call in calls if "_scaled_mm" in call.op] == ["triton"] * 8


def test_merging_is_refused_and_unloading_gives_the_layer_back():
    model = adapted_layer(init_lora_weights=False)
    before = snapshot(model)
    for merge in model.merge_and_unload, model.merge_adapter:
        with pytest.raises(ValueError, match="merge it into the original model and convert that"):
            merge()
    assert snapshot(model) == before and type(model.unload()[0]) is fp8.nn.Linear


@pytest.mark.parametrize(
    ("options", "what"), [({"use_dora": True}, "Dora"), ({"init_lora_weights": "pissa"}, "pissa")]
)
def test_what_reads_the_weight_is_refused(options, what):
    with pytest.raises(ValueError, match=f"takes plain LoRA.* but got '?{what}"):
        adapted_layer(**options)


def test_a_frozen_layer_is_refused_as_one_to_train_whole():
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["o_proj"])
    with pytest.raises(ValueError, match="FP8 weights are frozen"):
        get_peft_model(converted(tiny("llama"))[0], config)


def test_experts_get_no_adapter_and_peft_says_so():
    model = converted(tiny("deepseek_v3"))[0]
    with pytest.raises(ValueError, match=r"targets \['down_proj'\], which are FP8 experts"):
        get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["down_proj"]))
    layers = {name for name, x in model.named_modules() if isinstance(x, fp8.nn.Linear)}
    with pytest.warns(UserWarning, match="gives FP8 experts no adapter"):
        adapted = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    assert set(adapted.targeted_module_names) == layers
    assert "model.layers.1.mlp.shared_experts.gate_proj" in layers


def test_convert_leaves_what_peft_has_wrapped():
    model, said = converted(get_peft_model(tiny("llama"), LoraConfig(target_modules=["q_proj"])))
    attention = model.base_model.model.model.layers[0].self_attn
    assert type(attention.q_proj) is peft.tuners.lora.Linear and "convert first" in said[0]
    assert not any(isinstance(x, fp8.nn.Linear) for x in attention.q_proj.modules())
    assert type(attention.k_proj) is fp8.nn.Linear


@pytest.mark.host
def test_peft_may_be_what_imports_the_package(tmp_path):
    script = """
        import peft, sys, torch
        model = torch.nn.Sequential(sys.modules["torch_fp8_ascend"].nn.Linear(16, 16))
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        print(type(model[0]).__name__)
    """
    variables = {"TORCH_FP8_ASCEND": "1", "PYTHONPATH": str(ROOT)}
    assert output_of(script, tmp_path, on_double=False, **variables) == "LoraLinear"
