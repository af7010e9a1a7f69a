"""`from_pretrained` on FP8 checkpoints, against stock transformers on the same values in bf16."""

import copy
import json

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, FineGrainedFP8Config

import torch_fp8_ascend as fp8
from tests.compiling import compiled
from tests.devices import DEVICE
from tests.inputs import BF16, FP16
from tests.nn import loaded
from tests.nn.expected import raw
from tests.nn.published import FORMATS, change_config, head_of, publish, tiny
from tests.nn.test_formats import rewrite
from tests.processes import output_of


@pytest.fixture(autouse=True)
def integrated():
    fp8.integrate("transformers")


def load(folder, head=AutoModelForCausalLM, **options):
    options = {"device_map": DEVICE, "output_loading_info": True} | options
    model, report = head.from_pretrained(folder, **options)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize("name", FORMATS)
def test_each_format(tmp_path, name):
    wide = publish(tiny("qwen3_moe"), tmp_path, name)
    model = load(tmp_path)
    loaded.assert_same_weights(model, wide)
    assert len(loaded.fp8_modules(model)) == 5 and model.dtype == BF16
    assert {activations for _, activations in loaded.schemes(model)} == {FORMATS[name].activations}
    assert {x.device.type for x in (*model.parameters(), *model.buffers())} == {DEVICE}


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("qwen3", "modelslim-mx"),
        ("gpt_neox", "modelopt"),
        ("mixtral", "compressed-blocks"),
        ("deepseek_v3", "deepseek"),
        ("mistral3", "mistral"),
    ],
)
def test_each_kind_of_model_runs_on_our_kernels(tmp_path, model_type, name):
    wide = publish(tiny(model_type), tmp_path, name)
    model = load(tmp_path, head_of(model_type))
    loaded.assert_same_weights(model, wide)
    with fp8.record() as calls:
        loaded.assert_close_logits(model, wide)
    ops = [call.op for call in calls]
    assert ("fp8_ascend.fused_experts" in ops) == (model_type in ("mixtral", "deepseek_v3"))
    assert sum(call.path == "triton" for call in calls) >= 4


def test_a_mixture_generates_copies_and_traces_whole(tmp_path):
    publish(tiny("qwen3_moe"), tmp_path, "deepseek")
    model, tokens = copy.deepcopy(load(tmp_path)), loaded.TOKENS.to(DEVICE)
    with torch.no_grad():
        traced = compiled(model, backend="eager")(tokens, use_cache=False).logits
    assert torch.equal(traced.cpu().double(), loaded.logits(model))
    generated = model.generate(tokens, max_new_tokens=2, min_new_tokens=2, do_sample=False)
    assert generated.shape == (1, 7) and generated[0, 5] == traced[0, -1].argmax()


@pytest.mark.host
def test_the_usual_options(tmp_path):
    wide = publish(tiny("qwen3"), tmp_path / "inner", "deepseek")
    model = load(tmp_path, subfolder="inner", dtype=FP16, device_map={"": DEVICE})
    assert model.dtype == FP16 and model.lm_head.weight is model.model.embed_tokens.weight
    assert loaded.schemes(model) == {("128x128", "dynamic")}
    loaded.assert_same_weights(load(tmp_path / "inner", AutoModel), wide.model)


@pytest.mark.host
def test_a_declaration_under_text_config(tmp_path):
    wide = publish(tiny("llava"), tmp_path, "compressed-blocks")
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["text_config"]["quantization_config"] = settings.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(settings))
    model = load(tmp_path, head_of("llava"))
    assert loaded.schemes(model) == {("128x128", "weight_only")}
    loaded.assert_same_weights(model, wide)


@pytest.mark.host
def test_what_is_not_ours_is_left_to_transformers(tmp_path):
    wide = publish(tiny("qwen3"), tmp_path, "deepseek")
    assert not hasattr(load(tmp_path / "wide"), "hf_quantizer")
    asked = load(tmp_path, quantization_config=FineGrainedFP8Config(dequantize=True))
    fp8.disable(DEVICE)
    for model in asked, load(tmp_path, device_map="cpu"):
        assert not loaded.fp8_modules(model)
        loaded.assert_same_weights(model, wide)


@pytest.mark.host
def test_what_transformers_would_misread_is_ours_on_any_device(tmp_path):
    wide = publish(tiny("qwen3"), tmp_path, "modelopt")
    fp8.disable(DEVICE)
    model = load(tmp_path, device_map=None)
    assert len(loaded.fp8_modules(model)) == 7
    loaded.assert_same_weights(model, wide)


@pytest.mark.host
def test_refusals(tmp_path):
    publish(tiny("qwen3"), tmp_path, "deepseek")
    offloaded = {"model.embed_tokens": DEVICE, "lm_head": DEVICE, "model": "disk"}
    with pytest.raises(NotImplementedError, match="offloads model to the disk"):
        load(tmp_path, device_map=offloaded, offload_folder=tmp_path / "offload")
    up = "model.layers.0.mlp.up_proj"
    rewrite(tmp_path, {f"{up}.weight_scale_inv": None})
    with pytest.raises(ValueError, match=f"{up}.weight is FP8, but its scale is missing"):
        load(tmp_path)
    rewrite(tmp_path, {f"{up}.weight": None})
    with pytest.raises(ValueError, match=f"lacks the model's {up}.weight"):
        load(tmp_path)
    change_config(tmp_path, quantization_config={"quant_method": "fp8", "transform_config": "a"})
    with pytest.raises(ValueError, match="transform_config must be"):
        load(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(ValueError, match=r"model\.safetensors is truncated"):
        load(tmp_path)


@pytest.mark.double
def test_two_devices_match_one(tmp_path):
    publish(tiny("qwen3_moe", num_hidden_layers=3, num_experts=4), tmp_path, "deepseek")
    model = load(tmp_path, device_map="auto", max_memory={0: "700KB", 1: "2MB"})
    assert {x.w13.device.index for x in model.modules() if hasattr(x, "w13")} == {0, 1}
    assert raw(loaded.logits(model)) == raw(loaded.logits(load(tmp_path)))


@pytest.mark.host
def test_an_unedited_program_on_a_910b(tmp_path):
    wide = publish(tiny("qwen3_moe"), tmp_path, "deepseek")
    script = f"""
        import torch
        from transformers import AutoModelForCausalLM
        model = AutoModelForCausalLM.from_pretrained(".", device_map="npu")
        tokens = torch.tensor({loaded.TOKENS.tolist()}).npu()
        options = dict(max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
        torch.save(model.generate(tokens, **options).logits[0].cpu(), "logits.pt")
        print([x.activations for x in model.modules() if hasattr(x, "recipe")])
    """
    printed = output_of(script, tmp_path, TORCH_FP8_ASCEND="1", NPU_DOUBLE_SOC="Ascend910B4")
    assert printed == str(["weight_only"] * 5)
    got, right = torch.load(tmp_path / "logits.pt")[0], loaded.logits(wide)[0, -1]
    assert (got - right).norm() / right.norm() < 0.02


@pytest.mark.host
def test_two_ranks_match_one_device(tmp_path):
    sizes = {"moe_intermediate_size": 256, "v_head_dim": 128}
    publish(tiny("deepseek_v3", **sizes), tmp_path / "whole", "compressed-blocks")
    publish(tiny("qwen3", intermediate_size=384), tmp_path / "cut", "deepseek")
    script = f"""
        import os, torch, torch.distributed as dist
        from transformers import AutoModelForCausalLM
        from transformers.distributed import DistributedConfig

        def run(rank):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
            torch.npu.set_device(rank)
            store, found = dist.FileStore("store", 2), []
            dist.init_process_group("hccl", store=store, rank=rank, world_size=2)
            by_expert = DistributedConfig(tp_size=2, enable_expert_parallel=True)
            for options in dict(tp_plan="auto"), dict(distributed_config=by_expert):
                model = AutoModelForCausalLM.from_pretrained("whole", **options)
                with torch.no_grad():
                    logits = model(torch.tensor({loaded.TOKENS.tolist()}).npu()).logits.cpu()
                found.append((logits, model.model.layers[0].mlp.experts.w2.shape))
            torch.save(found, f"{{rank}}.pt")
            try:
                AutoModelForCausalLM.from_pretrained("cut", tp_plan="auto")
            except ValueError as error:
                print(error)

        if __name__ == "__main__":
            torch.multiprocessing.spawn(run, nprocs=2)
    """
    printed = output_of(script, tmp_path, TORCH_FP8_ASCEND="1", GLOO_SOCKET_IFNAME="lo")
    assert "down_proj.weight has a scale for every 128 of its 384 columns" in printed
    right = loaded.logits(load(tmp_path / "whole"))
    for rank in 0, 1:
        logits, shapes = zip(*torch.load(tmp_path / f"{rank}.pt"), strict=True)
        assert shapes == ((4, 128, 256), (2, 128, 256))
        # Each rank rounds its own part of a sum to bf16.
        assert all((x - right).norm() / right.norm() < 0.01 for x in logits)
