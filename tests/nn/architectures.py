"""Tiny models of any architecture in transformers, and a check of `convert` on them.

`python -m tests.nn.architectures [MODEL_TYPE ...]` checks all that it can build.
"""

import collections
import copy
import inspect
import os
import sys
import warnings

import torch
import transformers
from torch.utils._pytree import tree_leaves
from transformers.models.auto import modeling_auto as auto

import torch_fp8_ascend as fp8

HEADS = (
    auto.MODEL_FOR_CAUSAL_LM_MAPPING,
    auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    auto.MODEL_FOR_MASKED_LM_MAPPING,
    auto.MODEL_MAPPING,
)
DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "num_decoder_layers",
    "encoder_layers",
    "decoder_layers",
    "depth",
]
SIZES = {
    64: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim "
    "hidden_size_global projection_dim out_hidden_size lru_width attention_hidden_size",
    48: "intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
    "d_inner dff intermediate_size_mlp dense_intermediate_size mlp_dim",
    24: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size",
    16: "head_dim d_kv d_head kv_channels v_head_dim q_lora_rank kv_lora_rank mamba_d_state "
    "state_size ssm_state_size linear_key_head_dim linear_value_head_dim mamba_chunk_size "
    "chunk_size qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input",
    32: "qk_head_dim",
    8: "rotary_dim mamba_n_heads",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok moe_topk moe_k top_k_experts",
    1: "n_group topk_group first_k_dense_replace n_groups",
    512: "vocab_size vocab_size_per_layer_input",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}


def shrunk(config, depth):
    """Its arguments, with known sizes made small. A list with an entry per layer is cut to fit."""
    old_depth, options = getattr(config, "num_hidden_layers", None), {}
    for name, value in config.to_dict().items():
        if isinstance(part := vars(config).get(name), transformers.PreTrainedConfig):
            options[name] = type(part)(**shrunk(part, depth))
        elif name in DEPTHS and type(value) is int and depth:
            options[name] = 2
        elif name in SIZE_OF and (type(value) is int or (value is None and "expert" in name)):
            options[name] = SIZE_OF[name]
        elif isinstance(value, list) and len(value) == old_depth and depth:
            options[name] = [value[0], next((x for x in value if x != value[0]), value[0])]
        elif name.endswith("token_id") and type(value) is int and value >= 512:
            options[name] = 500 + value % 12
        elif name not in ("model_type", "transformers_version"):
            options[name] = value
    return options


def tiny(model_type, depth=True):
    """Without `depth` it keeps all its layers, for configs that number them in other ways."""
    kind = transformers.CONFIG_MAPPING[model_type]
    config = kind(**shrunk(kind(), depth))
    head = next(heads[kind] for heads in HEADS if kind in heads)
    head = head[0] if isinstance(head, tuple) else head
    with torch.device("meta"):
        if (size := head(copy.deepcopy(config)).num_parameters()) > 40e6:
            raise ValueError(f"{size} parameters are too many")
    model = head(config).eval()
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 and parameter.is_floating_point() and parameter.numel():
            parameter.data = exact_in_fp8(parameter)
        elif name.endswith(".bias"):
            parameter.data += torch.randn_like(parameter) / 16
    return model


def exact_in_fp8(weight):
    """Values near these that one power-of-two scale holds exactly, so rounding hides no fault."""
    weight = weight.detach() if weight.any() else torch.randn_like(weight) / 32
    scale = torch.exp2((weight.abs().max() / 448).log2().round())
    codes = (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float().contiguous()
    codes.view(-1)[weight.abs().argmax()] = 448
    return (codes * scale).to(weight.dtype)


def inputs_for(model):
    config, takes = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name if model.main_input_name in takes else "input_ids"
    vision = getattr(config, "vision_config", config)
    side = getattr(vision, "image_size", None) or 224
    shapes = {
        "pixel_values": (1, getattr(vision, "num_channels", 3), *(side, side)[:2])
        if isinstance(side, int)
        else (1, 3, *side),
        "input_values": (1, 4000),
        "input_features": (1, getattr(config, "num_mel_bins", 80), 3000),
    }
    names = [main] if isinstance(main, str) else list(main)
    if "pixel_values" in takes and not model.can_generate():
        names += ["pixel_values"] + ["input_ids"] * ("input_ids" in takes)
    if "decoder_input_ids" in takes:
        names.append("decoder_input_ids")
    return {
        name: torch.randn(shapes[name]) if name in shapes else torch.randint(3, 30, (1, 6))
        for name in names
    }


@torch.no_grad()
def run(model, inputs, generate=False):
    """The first output that holds several floats, in float64."""
    parameter = next(model.parameters())
    inputs = {
        name: x.to(parameter.device, parameter.dtype if x.is_floating_point() else x.dtype)
        for name, x in inputs.items()
    }
    torch.manual_seed(0)
    if generate:  # decoding takes other branches than a prompt does
        model.generate(**inputs, max_new_tokens=2, min_new_tokens=2, do_sample=False)
    outputs = (x for x in tree_leaves(model(**inputs)) if isinstance(x, torch.Tensor))
    return next(x for x in outputs if x.is_floating_point() and x.numel() > 8).cpu().double()


def converted(model, *args, **options):
    """A converted copy, and the text of each warning."""
    model = copy.deepcopy(model)  # under torch_npu, a process's first copy may warn
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = fp8.nn.convert(model, *args, **options)
    return model, [str(warning.message) for warning in caught]


def distance(got, right):
    return ((got - right).norm() / right.norm()).item()


def roughened(model):
    """With the noise of e4m3 on each linear layer's weight and input, and no code of ours."""

    def rough(x):
        return x * (1 + 0.027 * torch.randn_like(x))

    model = copy.deepcopy(model)
    for layer in (x for x in model.modules() if isinstance(x, torch.nn.Linear)):
        layer.weight.data = rough(layer.weight.data)
        layer.register_forward_pre_hook(lambda _, args: (rough(args[0]), *args[1:]))
    return model


def attempt(function, *args):
    try:
        return function(*args)
    except Exception:
        return None


def wide_run(model_type, depth):
    model = tiny(model_type, depth)
    inputs = inputs_for(model)
    right = run(model, inputs)
    return (model, inputs, right) if 0 < right.norm() < torch.inf else None


def survey(model_type):
    """A verdict, and its details. What fails with no conversion is no case."""
    case = attempt(wide_run, model_type, True) or attempt(wide_run, model_type, False)
    if case is None:
        return "not built", ""
    (model, inputs, right), limit = case, 0.25
    try:
        exact, said = converted(model, "tensorwise", activations="weight_only")
        errors = [distance(run(exact, inputs), right)]
        model.bfloat16()
        generate = model.can_generate() and attempt(run, model, inputs, True) is not None
        if (right := attempt(run, model, inputs)) is not None and right.isfinite().all():
            limit = max(limit, 2 * distance(run(roughened(model), inputs), right))
            errors.append(distance(run(converted(model)[0], inputs, generate), right))
    except Exception as error:
        return "FAILED", repr(error)[:300]
    details = " ".join([*(f"{error:.1e}" for error in errors), *" ".join(said).split()])
    if not (errors[0] < 1e-4 and errors[-1] < limit):
        return "FAILED", details
    return "warned" if said else "converted", details


def main():
    os.environ |= {"TRITON_INTERPRET": "1", "TORCH_FP8_ASCEND_FORCE": "torch", "TQDM_DISABLE": "1"}
    fp8.enable("cpu")
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts = collections.Counter()
    for model_type in sys.argv[1:] or sorted(transformers.CONFIG_MAPPING.keys()):
        torch.manual_seed(0)
        verdict, details = survey(model_type)
        verdicts[verdict] += 1
        print(f"{model_type}: {verdict} {details}", flush=True)
    print(dict(verdicts))
    sys.exit(verdicts["FAILED"] > 0)


if __name__ == "__main__":
    main()
