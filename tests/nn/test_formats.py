"""Each publisher's format, and transformers' own names for a model's tensors."""

import json

import pytest
import torch
from safetensors.torch import save_file

import torch_fp8_ascend as fp8
from tests.nn import loaded
from tests.nn.expected import raw, snapshot
from tests.nn.models import on_meta
from tests.nn.published import FORMATS, change_config, publish, tensors_in, tiny

pytestmark = pytest.mark.host


def load(model_type, folder):
    return fp8.nn.load_checkpoint(on_meta(lambda: tiny(model_type)), folder)


def rewrite(folder, changes):
    (path,) = folder.glob("*.safetensors")
    state = {key: x for key, x in (tensors_in(folder) | changes).items() if x is not None}
    save_file(state, path, {"format": "pt"})


@pytest.mark.parametrize("name", FORMATS)
def test_a_mixture_in_each_format(tmp_path, name):
    wide, form = publish(tiny("qwen3_moe"), tmp_path, name), FORMATS[name]
    model = load("qwen3_moe", tmp_path)
    loaded.assert_same_weights(model, wide)
    layer, state = model.model.layers[0], tensors_in(tmp_path)
    query, experts = layer.self_attn.q_proj, layer.mlp.experts
    assert (query.recipe, query.activations) == (form.recipe, form.activations)
    # Each stored matrix has a scale of its own, so a stack needs one for each row.
    assert experts.recipe == form.recipe.replace("tensorwise", "rowwise")
    assert experts.activations == form.activations
    assert raw(experts.w13[10, 128:]) == raw(state["model.layers.0.mlp.experts.10.up_proj.weight"])
    if form.activations == "static":
        assert query.input_scale.item() == experts.w2_input_scale.item() == 0.0625


@pytest.mark.parametrize(
    ("model_type", "stored_key", "count"),
    [
        ("gpt_neox", "embed_out.weight", 4),
        ("llava", "language_model.model.layers.0.mlp.up_proj.weight_scale_inv", 11),
        ("mistral3", "language_model.model.layers.0.mlp.up_proj.weight_scale_inv", 14),
        ("mixtral", "model.layers.0.block_sparse_moe.experts.0.w3.weight_scale_inv", 5),
        ("deepseek_v3", "model.layers.0.mlp.experts.3.up_proj.weight_scale_inv", 9),
    ],
)
def test_keys_that_transformers_renames(tmp_path, model_type, stored_key, count):
    wide = publish(tiny(model_type), tmp_path, "deepseek")
    model = load(model_type, tmp_path)
    assert stored_key in tensors_in(tmp_path) and stored_key not in wide.state_dict()
    assert len(loaded.fp8_modules(model)) == count
    loaded.assert_same_weights(model, wide)


def test_a_stack_takes_the_largest_input_scale_of_its_experts(tmp_path):
    publish(tiny("qwen3_moe"), tmp_path, "modelopt")
    rewrite(tmp_path, {"model.layers.0.mlp.experts.7.up_proj.input_scale": torch.tensor(3.0)})
    experts = load("qwen3_moe", tmp_path).model.layers[0].mlp.experts
    assert (experts.w13_input_scale.item(), experts.w2_input_scale.item()) == (3, 0.0625)


def test_experts_that_are_partly_wide_are_expanded_with_a_warning(tmp_path):
    wide = publish(tiny("qwen3_moe"), tmp_path, "deepseek", r"(gate|up|q)_proj\.weight")
    with pytest.warns(UserWarning, match="not all quantised in the same way: .*0.mlp.experts"):
        model = load("qwen3_moe", tmp_path)
    assert list(loaded.fp8_modules(model)) == ["model.layers.0.self_attn.q_proj"]
    loaded.assert_same_weights(model, wide)


def edited(name, **changes):
    def edit(folder):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return edit


def declared(**config):
    return lambda folder: change_config(folder, quantization_config=config)


def with_tensors(changes):
    changes = {f"model.layers.0.{key}": x for key, x in changes.items()}
    return lambda folder: rewrite(folder, changes)


SLIM, QUERY, EXPERT = "quant_model_description.json", "self_attn.q_proj", "mlp.experts.5.up_proj"
REFUSALS = {
    r"q_proj.weight must be .* but is 'W4A8_DYNAMIC'": (
        "modelslim-mx",
        edited(SLIM, **{f"model.layers.0.{QUERY}.weight": "W4A8_DYNAMIC"}),
    ),
    r"group_size must be 32 or 0, but is 64": ("modelslim-mx", edited(SLIM, group_size=64)),
    r"no place for .*input_layernorm.bias": (
        "modelslim-mx",
        with_tensors({"input_layernorm.bias": torch.ones(128)}),
    ),
    r"q_proj.weight_offset is not zero": (
        "modelslim-rows",
        with_tensors({f"{QUERY}.weight_offset": torch.ones(1)}),
    ),
    r"quant_algo must be .* but is 'NVFP4'": (
        "modelopt",
        declared(quant_method="modelopt", quant_algo="NVFP4"),
    ),
    r"moe_quant_algo must be .* but is 'NVFP4'": (
        "modelopt-mx",
        declared(quant_method="modelopt", quant_algo="MXFP8", moe_quant_algo="NVFP4"),
    ),
    r"expert_dtype must be 'fp8', but is 'fp4'": (
        "deepseek-v4",
        declared(quant_method="fp8", expert_dtype="fp4"),
    ),
    r"5.up_proj.weight is FP8, but its scale is missing": (
        "deepseek",
        with_tensors({f"{EXPERT}.weight_scale_inv": None}),
    ),
    r"5.up_proj.weight_scale_inv is F32 of shape \(2, 2\)": (
        "deepseek",
        with_tensors({f"{EXPERT}.weight_scale_inv": torch.ones(2, 2)}),
    ),
    r"no place for .*5.up_proj.pre_quant_scale": (
        "deepseek",
        with_tensors({f"{EXPERT}.pre_quant_scale": torch.ones(128)}),
    ),
    r"cannot make the model's .*gate_up_proj": (
        "deepseek",
        with_tensors({f"{EXPERT}.weight": None, f"{EXPERT}.weight_scale_inv": None}),
    ),
    r"5.up_proj.weight has shape \(128, 64\)|cannot make .*gate_up_proj": (
        "fbgemm",
        with_tensors({f"{EXPERT}.weight": torch.ones(128, 64).to(torch.float8_e4m3fn)}),
    ),
    r"q_proj.weight_scale holds nan": (
        "modelslim-mx",
        with_tensors({f"{QUERY}.weight_scale": torch.full((128, 4), 255, dtype=torch.uint8)}),
    ),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_cannot_be_honoured_is_named_and_leaves_the_model_as_it_was(tmp_path, message):
    name, damage = REFUSALS[message]
    publish(model := tiny("qwen3_moe"), tmp_path, name)
    damage(tmp_path)
    before = snapshot(model)
    with pytest.raises(ValueError, match=message):
        fp8.nn.load_checkpoint(model, tmp_path)
    assert snapshot(model) == before
