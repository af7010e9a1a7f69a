"""Tiny transformers models, and writers of each publisher's format that share no code with ours."""

import json
import re
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.inputs import BF16, E4M3, FP32

_TEXT = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
}
_VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
_EXPERTS = {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "head_dim": 16}
_GROUPS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
_PARTS = {"text_config": _TEXT, "vision_config": _VISION, "image_token_index": 63}
MODELS = {
    "qwen3": _TEXT | {"tie_word_embeddings": True},
    "qwen3_moe": _TEXT | _EXPERTS | {"num_experts": 12},  # "10" sorts before "2"
    "mixtral": _TEXT | {"num_local_experts": 3, "intermediate_size": 96},
    "deepseek_v3": _TEXT | _EXPERTS | _LATENT | _GROUPS,
    "gpt_neox": _TEXT,
    "gpt2": {"vocab_size": 64, "n_embd": 128, "n_layer": 1, "n_head": 2},
    "llava": _PARTS,
    "mistral3": _PARTS | {"vision_config": _VISION | {"head_dim": 32}},
}


def head_of(model_type):
    has_parts = "vision_config" in MODELS[model_type]
    return getattr(transformers, f"AutoModelFor{'ImageTextToText' if has_parts else 'CausalLM'}")


def tiny(model_type, dtype=BF16, **changes):
    settings = json.loads(json.dumps(MODELS[model_type] | changes))  # configs change their parts
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = head_of(model_type).from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model


def tensors_in(folder):
    return {name: x for path in folder.glob("*.safetensors") for name, x in load_file(path).items()}


def exponents(scale):
    return (scale.log2() + 127).to(torch.uint8)


@dataclass
class Format:
    """`block` is the rows and columns under one scale, where 0 stands for all."""

    recipe: str
    activations: str
    block: tuple[int, int]
    config: dict | None
    scale_name: str = "weight_scale"
    stored: object = torch.clone
    others: dict = field(default_factory=dict)  # the same beside every weight
    modelslim: str | None = None
    file: str = "config.json"

    def quantized(self, weight):
        """A layer's tensors and its values. Scales have four bits, so bf16 holds the values."""
        block = [size or whole for size, whole in zip(self.block, weight.shape, strict=True)]
        grid = [-(-whole // size) for size, whole in zip(block, weight.shape, strict=True)]
        scale = 2.0 ** torch.randint(-11, -8, grid)
        if self.recipe != "1x32" and self.stored is not exponents:
            scale *= torch.randint(8, 16, grid) / 8
        spread = scale.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        spread = spread[: weight.shape[0], : weight.shape[1]]
        codes = (weight.float() / spread).clamp(-448, 448).to(E4M3)
        others = {name: x.clone() for name, x in self.others.items()}
        tensors = {"weight": codes, self.scale_name: self.stored(scale), **others}
        return tensors, (codes.float() * spread).to(weight.dtype)

    def describe(self, folder, state):
        if self.modelslim:
            stems = {key.removesuffix("weight") for key, x in state.items() if x.dtype == E4M3}
            kinds = {
                key: self.modelslim if key[: key.rfind(".") + 1] in stems else "FLOAT"
                for key in state
            }
            described = {"model_quant_type": self.modelslim, "version": "1.0.0"} | kinds
            (folder / "quant_model_description.json").write_text(json.dumps(described))
        elif self.file != "config.json":
            (folder / self.file).write_text(json.dumps(self.config))
        elif self.config:
            change_config(folder, quantization_config=self.config)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def scalar(scale):
    return scale.reshape(())


def _fp8(block, **more):
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": block,
    } | more


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


def _quark(weight, inputs):
    sides = {"weight": weight, "input_tensors": inputs}
    sides = {name: side | {"dtype": "fp8_e4m3"} for name, side in sides.items()}
    return {"quant_method": "quark", "global_quant_config": sides}


_INPUT = {"input_scale": torch.tensor(0.0625, dtype=FP32)}
_BLOCKS = {"type": "float", "num_bits": 8, "strategy": "block", "block_structure": [128, 128]}
_COMPRESSED = {
    "quant_method": "compressed-tensors",
    "config_groups": {"0": {"targets": ["Linear"], "weights": _BLOCKS}},
}
FORMATS = {
    "deepseek": Format("128x128", "dynamic", (128, 128), _fp8([128, 128]), "weight_scale_inv"),
    "deepseek-v4": Format(
        "128x128", "dynamic", (128, 128), _fp8([128, 128], scale_fmt="ue8m0"), "scale", exponents
    ),
    "mistral": Format(
        "tensorwise",
        "static",
        (0, 0),
        _fp8(None, activation_scheme="static"),
        "weight_scale_inv",
        scalar,
        {"activation_scale": _INPUT["input_scale"]},
    ),
    "mxfp8": Format(
        "1x32",
        "dynamic",
        (1, 32),
        _fp8([1, 32], quant_method="mxfp8"),
        "weight_scale_inv",
        exponents,
    ),
    "modelslim-mx": Format(
        "1x32", "dynamic", (1, 32), None, stored=exponents, modelslim="W8A8_MXFP8"
    ),
    "modelslim-rows": Format(
        "rowwise",
        "dynamic",
        (1, 0),
        None,
        others={"weight_offset": torch.zeros(1)},
        modelslim="W8A8FP8_DYNAMIC",
    ),
    "modelopt": Format(
        "tensorwise", "static", (0, 0), _modelopt("FP8"), stored=scalar, others=_INPUT
    ),
    "modelopt-file": Format(
        "tensorwise",
        "static",
        (0, 0),
        {"quantization": {"quant_algo": "FP8"}},
        stored=scalar,
        others=_INPUT,
        file="hf_quant_config.json",
    ),
    "modelopt-mx": Format("1x32", "dynamic", (1, 32), _modelopt("MXFP8"), stored=exponents),
    "modelopt-rows": Format(
        "rowwise", "dynamic", (1, 0), _modelopt("fp8_per_channel_per_token"), stored=torch.flatten
    ),
    "modelopt-blocks": Format(
        "128x128",
        "dynamic",
        (128, 128),
        _modelopt("FP8_PB_WO"),
        stored=lambda x: x[:, None, :, None].clone(),
    ),
    "fbgemm": Format(
        "rowwise", "dynamic", (1, 0), {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    ),
    "compressed-blocks": Format("128x128", "weight_only", (128, 128), _COMPRESSED),
    "quark": Format(
        "rowwise",
        "dynamic",
        (1, 0),
        _quark({"qscheme": "per_channel"}, {"qscheme": "per_channel", "is_dynamic": True}),
        stored=torch.flatten,
    ),
    "auto-round": Format(
        "1x32",
        "dynamic",
        (1, 32),
        {"quant_method": "auto-round", "bits": 8, "data_type": "mx_fp", "group_size": 32},
        stored=exponents,
    ),
    "undeclared": Format("rowwise", "dynamic", (1, 0), None),
}

_PROJECTION = r"(_proj(_with_mqa)?|\.w[123]|dense\w*|query_key_value)\.weight$"


def publish(model, folder, name, chosen=_PROJECTION):
    """Writes `folder` in that format, and gives stock transformers' model of the same values."""
    form, twin = FORMATS[name], folder / "wide"
    model.save_pretrained(twin)
    wide, state = tensors_in(twin), {}
    for key, weight in wide.items():
        if re.search(chosen, key) and weight.dim() == 2:
            tensors, wide[key] = form.quantized(weight)
            state |= {key.removesuffix("weight") + end: x for end, x in tensors.items()}
        else:
            state[key] = weight
    save_file(wide, twin / "model.safetensors", {"format": "pt"})
    stem = "quant_model_weights" if form.modelslim else "model"
    save_file(state, folder / f"{stem}.safetensors", {"format": "pt"})
    (folder / "config.json").write_text((twin / "config.json").read_text())
    form.describe(folder, state)
    return type(model).from_pretrained(twin)
