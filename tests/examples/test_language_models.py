"""A real transformers Llama, converted, and as the real compressed-tensors writes it."""

import re

import pytest
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.quant_scheme import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import torch_fp8_ascend as fp8
from tests.compiling import compiled
from tests.devices import DEVICE
from tests.inputs import BF16, FP16, FP32
from tests.nn import expected
from tests.nn.expected import raw
from tests.nn.models import on_meta, uneven
from torch_fp8_ascend.testing.formats import assert_matches


def llama(dtype=BF16):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    config = LlamaConfig(vocab_size=128, num_attention_heads=2, tie_word_embeddings=True, **sizes)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_tokenizer(folder):
    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    template = "{{ messages[0].content }}"
    PreTrainedTokenizerFast(tokenizer_object=letters, chat_template=template).save_pretrained(
        folder
    )


def scheme(preset, targets=("Linear",), **changes):
    return preset_name_to_scheme(preset, list(targets)).model_copy(update=changes)


def write_compressed(folder, groups, dtype=BF16):
    """What llm-compressor does, with a block's extremes as its observer."""
    model = llama(dtype)
    groups = {f"group_{number}": group for number, group in enumerate(groups)}
    ignore = ["lm_head", "re:.*o_proj"]
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=ignore))
    for layer in model.modules():
        if hasattr(layer, "weight_scale"):
            rows, columns = (*layer.weight_scale.shape, 1)[:2]
            blocks = layer.weight.detach().unflatten(1, (columns, -1)).unflatten(0, (rows, -1))
            extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
            scale, _ = calculate_qparams(*extremes, layer.quantization_scheme.weights)
            layer.weight_scale.data.copy_(scale.view_as(layer.weight_scale))
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.03)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size="60KB")
    compressor.update_config(folder)
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


@pytest.mark.host
@pytest.mark.parametrize(
    ("group", "dtype", "stored_as", "recipe", "activations"),
    [
        (scheme("FP8"), FP16, "tensorwise", "tensorwise", "static"),
        (scheme("FP8_DYNAMIC"), BF16, "rowwise", "rowwise", "dynamic"),
        (scheme("FP8_BLOCK"), FP32, "128x128", "128x128", "dynamic"),
        (scheme("MXFP8"), BF16, "1x32", "1x32", "dynamic"),
        (scheme("FP8_DYNAMIC", input_activations=None), BF16, "rowwise", "rowwise", "weight_only"),
        (
            scheme("FP8_DYNAMIC", weights=scheme("FP8").weights),
            BF16,
            "tensorwise",
            "rowwise",
            "dynamic",
        ),
    ],
)
def test_compressed_tensors(tmp_path, group, dtype, stored_as, recipe, activations):
    state = write_compressed(tmp_path, [group], dtype)
    model = fp8.nn.load_checkpoint(on_meta(lambda: llama(dtype)), tmp_path).to(DEVICE)
    loaded = model.state_dict()
    assert all(raw(loaded[name]) == raw(x) for name, x in state.items() if "scale" not in name)
    assert type(model.model.layers[0].self_attn.o_proj) is torch.nn.Linear
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert raw(model.model.rotary_emb.inv_freq) == raw(llama(dtype).model.rotary_emb.inv_freq)

    name = "model.layers.0.mlp.down_proj"
    layer, x = model.get_submodule(name), uneven(3, 256, dtype=dtype)
    assert (layer.recipe, layer.activations) == (recipe, activations)
    scales = [
        expected.per_element(*pair, (128, 256))
        for pair in ((state[f"{name}.weight_scale"], stored_as), (layer.weight_scale, recipe))
    ]
    assert (scales[0] == scales[1]).all()
    if activations == "static":
        assert layer.input_scale.item() == state[f"{name}.input_scale"].item()
    assert_matches(layer(x), expected.of_layer(layer, x))


@pytest.mark.host
def test_compressed_tensors_int8_is_refused(tmp_path):
    write_compressed(tmp_path, [scheme("W8A8")])
    with pytest.raises(ValueError, match=r"unknown quantisation scheme .* but is 'int'"):
        fp8.nn.load_checkpoint(on_meta(llama), tmp_path)


def test_checkpoint_example_with_a_scheme_for_each_group(tmp_path, example):
    mlp = scheme("FP8_BLOCK", ["re:.*mlp.*proj"], input_activations=None)
    write_compressed(tmp_path, [scheme("FP8"), mlp])
    save_tokenizer(tmp_path)
    with fp8.record() as calls:
        printed = example("checkpoint.py", tmp_path, "--prompt", "ab", "--new-tokens", 1)
    assert printed.startswith("3 layers: tensorwise, static\n3 layers: 128x128, weight_only\n")
    assert len(calls) >= 6 and {call.path for call in calls} == {"triton"}


def test_inference_example(tmp_path, example):
    llama().save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    sizes = "--loss-tokens", 16, "--new-tokens", 1
    printed = example("inference.py", "--model", tmp_path, "--activations", "static", *sizes)
    assert f"7 layers on {DEVICE}; paths: ['triton']" in printed and "51.4% of bf16's" in printed
    loss, bf16 = map(float, re.search(r"tokens: (\S+), bf16 (\S+),", printed).groups())
    assert loss == pytest.approx(bf16, rel=0.01) and loss != bf16


@pytest.mark.host
def test_a_converted_llama_saves_reloads_and_traces_whole(tmp_path):
    model, tokens = fp8.nn.convert(llama()), torch.arange(5, device=DEVICE)[None]
    model.save_pretrained(tmp_path)
    loaded = fp8.nn.load_checkpoint(on_meta(llama), tmp_path).to(DEVICE)
    traced = compiled(loaded, backend="eager")(tokens, use_cache=False).logits
    assert raw(traced) == raw(model.to(DEVICE)(tokens, use_cache=False).logits)


def test_from_pretrained_example(tmp_path, example):
    llama().save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    options = "--save", tmp_path / "fp8", "--question", "ab", "--new-tokens", 1
    with fp8.record() as calls:
        printed = example("from_pretrained.py", tmp_path, *options)
    assert re.match(rf"7 layers on {DEVICE}\S*: rowwise, dynamic\n", printed)
    assert {call.path for call in calls} == {"triton"}
