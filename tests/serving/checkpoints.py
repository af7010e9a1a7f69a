"""Tiny FP8 checkpoints, as publishers write them, and the models that they stand for."""

import copy
import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn
VOCABULARY = 96
CHOSEN = 2  # experts for each token
COMMON = {"vocab_size": VOCABULARY, "num_hidden_layers": 1, "max_position_embeddings": 128}
COMMON |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "tie_word_embeddings": False}
BLOCKS = {"tensor": (None, None), "channel": (1, None), "group": (1, 128), "block": (128, 128)}


def llama(**changes):
    """No size is a multiple of 128, so q, k and v, and gate and up, meet inside a block."""
    sizes = {"hidden_size": 192, "intermediate_size": 160, "head_dim": 64}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1, "attention_bias": True}
    return transformers.LlamaConfig(**COMMON | sizes | heads | changes)


def qwen3_moe(**changes):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "head_dim": 128}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    experts = {"num_experts": 4, "num_experts_per_tok": CHOSEN, "norm_topk_prob": True}
    return transformers.Qwen3MoeConfig(**COMMON | sizes | heads | experts | changes)


def deepseek_v3(**changes):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "first_k_dense_replace": 0}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "v_head_dim": 128}
    latent = {"q_lora_rank": 128, "kv_lora_rank": 512, "qk_nope_head_dim": 128}
    experts = {"n_routed_experts": 4, "num_experts_per_tok": CHOSEN, "n_shared_experts": 1}
    router = {"n_group": 1, "topk_group": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    return transformers.DeepseekV3Config(
        **COMMON | sizes | heads | latent | experts | router | changes
    )


def fp8_config(strategy, activations="dynamic", skipped=()):
    return {
        "quant_method": "fp8",
        "activation_scheme": activations,
        "weight_block_size": [128, 128] if strategy == "block" else None,
        "modules_to_not_convert": list(skipped),
    }


def compressed_tensors_config(groups, skipped=()):
    """`groups` gives a strategy and a kind of activations for each target."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    shapes = {"block": {"block_structure": [128, 128]}, "group": {"group_size": 128}}
    inputs = {
        "dynamic": fp8 | {"strategy": "token", "dynamic": True},
        "static": fp8 | {"strategy": "tensor", "dynamic": False},
        "weight_only": None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": ["lm_head", *skipped],
        "config_groups": {
            f"group_{index}": {
                "targets": [target],
                "weights": fp8 | {"strategy": strategy} | shapes.get(strategy, {}),
                "input_activations": inputs[activations],
            }
            for index, (target, (strategy, activations)) in enumerate(groups.items())
        },
    }


def quantized(weight, strategy):
    """The FP8 weight, its scales, and their product. Each scale leaves its own headroom, so
    that a scale in the wrong place is wrong by a large factor."""
    rows, columns = (
        size or whole for size, whole in zip(BLOCKS[strategy], weight.shape, strict=True)
    )
    blocks = [strip.split(columns, 1) for strip in weight.float().split(rows)]
    scale = torch.tensor([[block.abs().max() for block in strip] for strip in blocks]) / 448
    scale *= 1 + 15 * torch.rand(scale.shape)
    each = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    each = each[: weight.shape[0], : weight.shape[1]]
    data = (weight / each).to(E4M3)
    return data, scale.reshape(()) if strategy == "tensor" else scale, data.float() * each


def write_16_bit(folder, config):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    for name, weight in model.named_parameters():
        if "norm" not in name:  # every layer moves the result by as much as its input does
            weight.data.normal_(std=1 if "embed" in name else weight.shape[-1] ** -0.5)
    model.bfloat16().save_pretrained(folder)


def quantize_folder(source, folder, quantization, schemes):
    """Writes `folder`, and leaves the dequantised model in `source`.

    The first pattern of `schemes` that is found in a layer's name gives its strategy and its kind
    of activations, or None to skip it.
    """
    plain, stored = load_file(source / "model.safetensors"), {}
    for name, tensor in list(plain.items()):
        stored[name], layer = tensor, name.removesuffix(".weight")
        scheme = next((x for pattern, x in schemes.items() if re.search(pattern, layer)), None)
        if layer == name or scheme is None:
            continue
        stored[name], scale, plain[name] = quantized(tensor, scheme[0])
        is_inv = quantization["quant_method"] == "fp8" and scheme[0] == "block"
        stored[f"{layer}.weight_scale" + "_inv" * is_inv] = scale
        if scheme[1] == "static":
            stored[f"{layer}.input_scale"] = (1 + torch.rand(())) * 16 / 448
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    save_file(plain, source / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))


def log_probabilities(folder, tokens):
    """Of every next token, after each of `tokens`, and the router's margin at each of them."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float64, experts_implementation="eager"
    )
    margins = torch.full((len(tokens),), torch.inf)

    def note_margins(router, inputs):
        ranked = (
            (inputs[0].flatten(0, -2) @ router.weight.T.to(inputs[0].dtype)).topk(CHOSEN + 1).values
        )
        margins.copy_(ranked[:, -2] - ranked[:, -1])

    if router := getattr(model.model.layers[0].mlp, "gate", None):
        router.register_forward_pre_hook(note_margins)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].double().log_softmax(-1), margins


def assert_close(folder, answers, rounds):
    """Each answer is a prompt, the tokens after it, and all log-probabilities at each of those.

    bf16 adds 0.2% of noise in each layer, and where a value `rounds` to e4m3, that adds 2.7%.
    A step whose choice of experts is nearer than that noise may go either way, and is left out.
    """
    limit, errors = 0.06 if rounds else 0.01, []
    for prompt, tokens, got in answers:
        found = log_probabilities(folder, prompt + tokens[:-1])
        right, margins = (x[len(prompt) - 1 :] for x in found)
        spread = (right - right.mean(1, keepdim=True)).norm(dim=1)
        errors += ((torch.tensor(got) - right).norm(dim=1) / spread)[margins > 2 * limit].tolist()
    assert len(errors) >= 2 and max(errors) < limit, errors
