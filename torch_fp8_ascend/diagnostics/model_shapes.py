"""The (N, K) and the schemes of a transformer's linear layers, from its config.json."""

import json
from pathlib import Path
from typing import Any

from torch_fp8_ascend.diagnostics.devices import CommandError
from torch_fp8_ascend.nn.checkpoint.declared import declared_schemes
from torch_fp8_ascend.nn.scheme import Scheme

# What families other than Llama's call these sizes.
_ALIASES = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads", "encoder_attention_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv"),
    "head_dim": ("d_kv",),
    "intermediate_size": ("ffn_dim", "ffn_hidden_size", "n_inner", "d_ff", "encoder_ffn_dim"),
}
_OF_EXPERTS = "moe_intermediate_size", "shared_expert_intermediate_size"


def read_config(path: Path) -> tuple[list[tuple[int, int]], list[Scheme]]:
    path = path / "config.json" if path.is_dir() else path
    try:
        whole = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CommandError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(whole, dict):
        raise CommandError(f"{path} must hold a JSON object, as a model's config.json does")
    config: dict[str, Any] = whole.get("text_config") or whole

    def size(name: str, default: int | None = None) -> int:
        value = next(filter(None, map(config.get, (name, *_ALIASES.get(name, ())))), default)
        if type(value) is not int or value < 0:
            raise CommandError(f"{path} must give {name} as a positive integer, but has {value!r}")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    if latent := size("kv_lora_rank", 0):  # DeepSeek's attention
        plain, rotary, value = (size(f"{x}_head_dim") for x in ("qk_nope", "qk_rope", "v"))
        query_rank = size("q_lora_rank", hidden)
        shapes = [(query_rank, hidden)] if query_rank != hidden else []
        shapes += [(heads * (plain + rotary), query_rank), (latent + rotary, hidden)]
        shapes += [(heads * (plain + value), latent), (hidden, heads * value)]
    else:
        width = size("head_dim", hidden // heads)
        one_key = config.get("multi_query") and not config.get("new_decoder_architecture")
        query, key = heads * width, (1 if one_key else size("num_key_value_heads", heads)) * width
        # Serving stacks fuse Q, K and V, and gate and up; transformers does not.
        shapes = [(query, hidden), (key, hidden), (query + 2 * key, hidden), (hidden, query)]
    widths = size("intermediate_size", 4 * hidden), *(size(name, 0) for name in _OF_EXPERTS)
    for inner in filter(None, widths):
        shapes += [(inner, hidden), (2 * inner, hidden), (hidden, inner)]
    return list(dict.fromkeys(shapes)), declared_schemes(whole)
