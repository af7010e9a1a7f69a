"""The (N, K) of a transformer's linear layers, from its Hugging Face config.json."""

import json
from pathlib import Path
from typing import Any

from torch_fp8_ascend.diagnostics.devices import CommandError


def read_config(path: Path) -> tuple[list[tuple[int, int]], bool]:
    """Also says whether the model's weights have 128x128 block scales."""
    path = path / "config.json" if path.is_dir() else path
    try:
        whole = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CommandError(f"Cannot read {path} as JSON: {error}") from error
    if not isinstance(whole, dict):
        raise CommandError(f"{path} must hold a JSON object, as a model's config.json does")
    config = whole.get("text_config") or whole

    def size(name: str, default: int | None = None) -> int:
        value = config.get(name) or default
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
        query, key = heads * width, size("num_key_value_heads", heads) * width
        # Serving stacks fuse Q, K and V, and gate and up; transformers does not.
        shapes = [(query, hidden), (key, hidden), (query + 2 * key, hidden), (hidden, query)]
    for inner in filter(None, (size("intermediate_size"), size("moe_intermediate_size", 0))):
        shapes += [(inner, hidden), (2 * inner, hidden), (hidden, inner)]
    quantization: dict[str, Any] = whole.get("quantization_config") or {}
    return list(dict.fromkeys(shapes)), quantization.get("weight_block_size") == [128, 128]
