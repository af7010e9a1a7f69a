"""Checkpoints as DeepSeek, Qwen and ComfyUI lay them out, and damaged ones."""

import json
import warnings

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import torch_fp8_ascend as fp8
from tests.devices import DEVICE
from tests.inputs import BF16, E4M3, E5M2, FP16, FP32
from tests.nn import expected
from tests.nn.expected import raw, snapshot
from tests.nn.models import K, LanguageModel, N, on_meta, uneven
from tests.processes import output_of
from torch_fp8_ascend.testing.formats import assert_matches, rounded, values

INDEX, SHARDS = "model.safetensors.index.json", ["one.safetensors", "two.safetensors"]
DEEPSEEK = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def scales(*shape, dtype=FP32):
    return (torch.rand(shape) / 8 + 0.01).to(dtype)


def tensors(companions, dtype=E4M3):
    """A LanguageModel with `up` in FP8, `down` in bf16, and no copy of the tied head."""
    state = LanguageModel().state_dict()
    del state["lm_head.weight"]
    return state | {"up.weight": torch.randn(N, K).to(dtype)} | companions


def write(folder, state, config=None, metadata=None):
    weight_map = {name: SHARDS[number % 2] for number, name in enumerate(sorted(state))}
    for shard in SHARDS:
        held = {name: x for name, x in state.items() if weight_map[name] == shard}
        save_file(held, folder / shard, metadata)
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    if config:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return folder


def comfy_settings(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def marker(size):
    return {"scaled_fp8": torch.zeros(size).to(E4M3)}


# The recipe and activations that a style must get, its config, and its tensors.
STYLES = {
    "deepseek": ("128x128", "dynamic", DEEPSEEK, {"up.weight_scale_inv": scales(2, 2)}),
    "qwen": ("128x128", "dynamic", None, {"up.weight_scale_inv": scales(2, 2, dtype=BF16)}),
    "e8m0 blocks": ("128x128", "dynamic", None, {"up.weight_scale_inv": scales(2, 2, dtype=torch.float8_e8m0fnu)}),
    "flat rows": ("rowwise", "dynamic", None, {"up.weight_scale": scales(N, dtype=torch.float64)}),
    "a row of rows": ("rowwise", "dynamic", None, {"up.weight_scale": scales(1, N)}),
    "groups": ("1x128", "dynamic", None, {"up.weight_scale": scales(N, 2, dtype=FP16)}),
    "static": ("tensorwise", "static", {"quant_method": "fp8", "activation_scheme": "static"}, {"up.weight_scale": scales(), "up.input_scale": scales()}),
    "comfy": ("tensorwise", "static", None, {"up.scale_weight": scales(), "up.scale_input": scales(), **marker(0)}),
    "comfy, uncalibrated": ("tensorwise", "dynamic", None, {"up.scale_weight": scales(1), "up.scale_input": torch.ones(()), **marker(0)}),
    "comfy, full precision": ("tensorwise", "weight_only", None, {"up.scale_weight": scales(), **marker(2)}),
    "comfy_quant": ("tensorwise", "weight_only", None, {"up.weight_scale": scales(), "up.comfy_quant": comfy_settings(format="float8_e4m3fn", full_precision_matrix_mult=True)}),
    "no scale": ("tensorwise", "dynamic", None, {}),
}  # fmt: skip


@pytest.mark.parametrize("style", STYLES)
def test_styles_load_bit_for_bit(tmp_path, style):
    recipe, activations, config, companions = STYLES[style]
    state = tensors(companions, E5M2 if style == "comfy" else E4M3)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(the model lacks|scales missing)")
        model = fp8.nn.load_checkpoint(on_meta(), write(tmp_path, state, config)).to(DEVICE)
    assert (model.up.recipe, model.up.activations) == (recipe, activations)
    assert type(model.down) is nn.Linear and model.lm_head.weight is model.embed.weight
    loaded = snapshot(model)
    assert all(loaded[name] == raw(x) for name, x in state.items() if name not in companions)

    weight_scale, input_scale, *_ = *companions.values(), torch.ones(()), None
    x, weights = uneven(3, K), (state["up.weight"], weight_scale, state["up.bias"])
    assert_matches(model.up(x), expected.linear(x, *weights, recipe, activations, input_scale))


def deepseek(folder):
    return write(folder, tensors(STYLES["deepseek"][3]), DEEPSEEK)


def test_every_way_to_name_it_and_to_make_the_model(tmp_path, capsys):
    state = tensors(STYLES["deepseek"][3])
    (single := tmp_path / "single").mkdir()
    save_file(state, single / "any.safetensors")
    (single / "._any.safetensors").write_text("macOS")
    paths = write(tmp_path, state), str(tmp_path / INDEX), single, single / "any.safetensors"
    models = on_meta(), LanguageModel(), LanguageModel().to(DEVICE), fp8.nn.convert(LanguageModel())
    results = [snapshot(fp8.nn.load_checkpoint(*pair)) for pair in zip(models, paths, strict=True)]
    assert results == results[:1] * 4
    assert {x.device.type for x in (*models[2].parameters(), *models[2].buffers())} == {DEVICE}
    assert "Loading: 100%" in capsys.readouterr().err


def test_json_as_other_tools_save_it(tmp_path):
    clean = snapshot(fp8.nn.load_checkpoint(on_meta(), deepseek(tmp_path)))
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("128", "128.0"))
    for name, encoding in (INDEX, "utf-8-sig"), ("config.json", "utf-16"):
        (tmp_path / name).write_text((tmp_path / name).read_text() + "\r\n", encoding)
    assert snapshot(fp8.nn.load_checkpoint(on_meta(), tmp_path)) == clean


def test_weights_outlive_their_files(tmp_path):
    model = fp8.nn.load_checkpoint(on_meta(), deepseek(tmp_path))
    before = snapshot(model)
    for shard in SHARDS:
        (tmp_path / shard).write_bytes(bytes((tmp_path / shard).stat().st_size))
    assert snapshot(model) == before


def test_an_all_in_one_comfy_file_with_fp8_everywhere(tmp_path):
    state = {name: x.to(E4M3) for name, x in tensors({}).items()}
    state |= {f"{name}.scale_weight": scales() for name in ("embed", "up", "down")} | marker(0)
    prefixed = {f"model.diffusion_model.{name}": x for name, x in state.items()}
    model = fp8.nn.load_checkpoint(
        LanguageModel(), write(tmp_path, prefixed | {"vae.norm.bias": torch.ones(3)})
    )
    assert raw(model.up.weight) == raw(state["up.weight"])
    assert raw(model.up.bias) == raw(state["up.bias"].bfloat16())
    exact = values(state["embed.weight"]) * state["embed.scale_weight"].item()
    np.testing.assert_array_equal(values(model.embed.weight), rounded(rounded(exact, FP32), BF16))


def test_a_tied_tensor_stored_twice_stays_tied(tmp_path):
    state = tensors({})
    write(tmp_path, state | {"lm_head.weight": state["embed.weight"].clone()})
    model = fp8.nn.load_checkpoint(on_meta(), tmp_path)
    assert model.lm_head.weight is model.embed.weight


def test_tensors_that_play_no_part_get_a_warning(tmp_path):
    spare = {
        "up.k_scale": scales(),
        "draft.weight": torch.ones(2),
        "up.weight_zero_point": torch.zeros(1),
    }
    with pytest.warns(
        UserWarning, match="the model lacks: (draft.weight, up.k_scale|up.k_scale, draft.weight)$"
    ):
        fp8.nn.load_checkpoint(on_meta(), write(tmp_path, tensors(spare)))


def test_scaled_weights_that_lost_every_scale_get_a_warning(tmp_path):
    weight = torch.linspace(-448, 1, N * K).view(N, K).to(E4M3)
    with pytest.warns(UserWarning, match="are the scales missing"):
        fp8.nn.load_checkpoint(on_meta(), write(tmp_path, tensors({"up.weight": weight})))


def test_a_module_with_scales_of_its_own_gets_the_tensors_as_they_are(tmp_path):
    state = {"weight": torch.randn(N, K).to(E4M3), "weight_scale": scales(N, 1)}
    module = nn.Module()
    for name, tensor in state.items():
        module.register_buffer(name, torch.zeros_like(tensor))
    fp8.nn.load_checkpoint(module, write(tmp_path, state))
    assert snapshot(module) == {name: raw(tensor) for name, tensor in state.items()}


class WithTable(LanguageModel):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(3.0), persistent=False)


def test_a_meta_buffer_that_no_file_holds(tmp_path):
    model = on_meta(WithTable)
    with pytest.raises(ValueError, match="the buffer table is on the meta device"):
        fp8.nn.load_checkpoint(model, deepseek(tmp_path))
    assert model.up.weight.is_meta

    class Resettable(WithTable):
        def reset_parameters(self):
            self.table.copy_(torch.arange(3.0))
            self.norm.bias.fill_(9)

    model = on_meta(Resettable)
    with torch.inference_mode():
        fp8.nn.load_checkpoint(model, tmp_path)
    assert model.table.tolist() == [0, 1, 2] and not model.norm.bias.any()


def test_a_meta_buffer_that_only_the_parent_can_fill(tmp_path):
    """As Gemma's embedding scale: the reset_parameters that its module inherits ignores it."""

    class Parent(LanguageModel):
        def _init_weights(self, module):
            module.factor.fill_(7)

    model = on_meta(Parent)
    model.embed.register_buffer("factor", torch.empty((), device="meta"), persistent=False)
    assert fp8.nn.load_checkpoint(model, deepseek(tmp_path)).embed.factor == 7


def changed(changes, config=DEEPSEEK, metadata=None):
    def damage(folder):
        (folder / "config.json").unlink()
        state = tensors(STYLES["deepseek"][3]) | changes
        write(folder, {name: x for name, x in state.items() if x is not None}, config, metadata)

    return damage


def cut(name, length):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:length])


def compressed(**weights):
    weights = {
        "type": "float",
        "num_bits": 8,
        "strategy": "block",
        "block_structure": [128, 128],
    } | weights
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"0": {"targets": ["Linear"], "weights": weights}},
    }


def nested(**parts):
    settings = {name: {"quantization_config": config} for name, config in parts.items()}
    return lambda folder: (folder / "config.json").write_text(json.dumps(settings))


def test_a_scale_that_the_index_leaves_out(tmp_path):
    state = tensors({"up.weight_scale": scales(N, 1)})
    index = json.loads((write(tmp_path, state) / INDEX).read_text())
    del index["weight_map"]["up.weight_scale"]
    (tmp_path / INDEX).write_text(json.dumps(index))
    model = fp8.nn.load_checkpoint(on_meta(), tmp_path)
    assert raw(model.up.weight_scale) == raw(state["up.weight_scale"])
    for shard in SHARDS:
        save_file(load_file(tmp_path / shard) | {"up.weight_scale": scales(N, 1)}, tmp_path / shard)
    with pytest.raises(ValueError, match=r"both .* and .* hold up.weight_scale"):
        fp8.nn.load_checkpoint(on_meta(), tmp_path)


@pytest.mark.parametrize("part", ["text_config", "llm_config"])
def test_a_declaration_under_a_part_of_the_model(tmp_path, part):
    nested(**{part: compressed()})(deepseek(tmp_path))
    assert fp8.nn.load_checkpoint(on_meta(), tmp_path).up.activations == "weight_only"


DAMAGE = {
    r"transform_config must be {}, but is 'a'": nested(text_config=compressed() | {"transform_config": "a"}),
    r"transform_config must be {}, but is 'b'": changed({}, DEEPSEEK | {"transform_config": "b"}),
    r"text_config and vision_config in different ways": nested(text_config=DEEPSEEK, vision_config=compressed()),
    r"shards that are missing: .*two.safetensors": lambda folder: (folder / SHARDS[1]).unlink(),
    r"two.safetensors is truncated": cut(SHARDS[1], -1),
    r"one.safetensors is truncated": cut(SHARDS[0], 0),
    r"index.json is not valid JSON": cut(INDEX, 30),
    r"config.json is not valid JSON": cut("config.json", 30),
    r"has no weight_map": lambda folder: (folder / INDEX).write_text("{}"),
    r"one.safetensors, two.safetensors: pass one": lambda folder: (folder / INDEX).unlink(),
    r"two.safetensors lacks .* which model.safetensors.index.json lists": lambda folder: save_file({}, folder / SHARDS[1]),
    r"holds no .safetensors file": lambda folder: [(folder / name).unlink() for name in (INDEX, *SHARDS)],
    r"lacks the model's norm.bias": changed({"norm.bias": None}),
    r"up.weight is FP8, but its scale is missing": changed({"up.weight_scale_inv": None}),
    r"down.weight is FP8, but its scale is missing": changed({"down.weight": torch.ones(K, N).to(E4M3)}, None),
    r"up.input_scale is missing": changed({}, DEEPSEEK | {"activation_scheme": "static"}),
    r"up.input_scale must be one float": changed({"up.input_scale": scales(2)}),
    r"up.input_scale holds 0.0": changed({"up.input_scale": torch.zeros(1)}, None),
    r"up.weight_scale_inv holds nan": changed({"up.weight_scale_inv": torch.full((2, 2), torch.nan)}),
    r"both up.weight_scale and up.weight_scale_inv": changed({"up.weight_scale": scales(2, 2)}),
    r"up.weight_scale_inv is F32 of shape \(3, 4\)": changed({"up.weight_scale_inv": scales(3, 4)}, None),
    r"up.weight_scale_inv is U8": changed({"up.weight_scale_inv": torch.ones(N, 7, dtype=torch.uint8)}, None),
    r"up.weight must be .* but is I8": changed({"up.weight": torch.ones(N, K, dtype=torch.int8)}),
    r"up.weight has shape \(200, 136\)": changed({"up.weight": torch.ones(K, N).to(E4M3)}),
    r"unclear whether up.weight_scale_inv has been applied": changed({"up.weight": torch.ones(N, K)}),
    r"up.weight_zero_point is not zero": changed({"up.weight_zero_point": torch.ones(1)}),
    r"no place for up.pre_quant_scale": changed({"up.pre_quant_scale": scales(K)}),
    r"norm.bias has scales": changed({"norm.bias": torch.ones(K).to(E4M3), "norm.bias_scale_inv": scales()}),
    r"ties embed.weight to lm_head.weight": changed({"lm_head.weight": torch.ones(40, K, dtype=BF16)}),
    r"quant_method must be .* but is 'awq'": changed({}, {"quant_method": "awq"}),
    r"weight_block_size must be .* but is \[100, 100\]": changed({}, DEEPSEEK | {"weight_block_size": [100, 100]}),
    r"type must be 'float', but is 'int'": changed({}, compressed(type="int")),
    r"transform_config must be": changed({}, compressed() | {"transform_config": {"config_groups": {}}}),
    r"quantization_config in config.json is malformed": changed({}, {"quant_method": "compressed-tensors"}),
    r"for up: format must be .* but is 'mxfp8'": changed({}, None, {"_quantization_metadata": '{"layers": {"up": {"format": "mxfp8"}}}'}),
    r"up.fp8_format says format version 2": changed({"up.fp8_format": torch.tensor([2])}),
}  # fmt: skip


@pytest.mark.host
@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_named_and_leaves_the_model_as_it_was(tmp_path, message):
    DAMAGE[message](deepseek(tmp_path))
    model = LanguageModel()
    before = snapshot(model)
    with pytest.raises((FileNotFoundError, ValueError), match=message):
        fp8.nn.load_checkpoint(model, tmp_path)
    assert snapshot(model) == before


@pytest.mark.host
def test_peak_memory_stays_near_the_fp8_size(tmp_path):
    state = {f"{i}.weight": torch.zeros(2048, 4096, dtype=E4M3) for i in range(16)}
    save_file(state, tmp_path / "model.safetensors")
    script = """
        import re, sys, torch, torch_fp8_ascend as fp8
        assert not {"safetensors", "triton", "torch._dynamo"} & set(sys.modules)
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
        layers = (torch.nn.Linear(4096, 2048, bias=False, device="meta") for _ in range(16))
        model, before = torch.nn.Sequential(*layers), peak()
        fp8.nn.load_checkpoint(model, ".")
        print(peak() - before)
    """
    size = sum(tensor.nbytes for tensor in state.values())
    assert 0.9 * size < int(output_of(script, tmp_path, on_double=False)) < 1.2 * size
