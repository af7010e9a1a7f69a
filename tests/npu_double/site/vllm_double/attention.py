"""Stand-ins for CANN's attention and its paged cache."""

import functools
import itertools

import torch
import torch.nn.functional as F
from npu_double import graphs
from npu_double.aten import on_host

from vllm_double.ops import npu_interleave_rope, npu_rms_norm, stands_in


def store(rows, cache, slots):
    """A slot below zero is padding."""

    def work(rows, cache, slots):
        kept = slots[slots >= 0].long()
        page = cache.shape[1]
        cache[kept // page, kept % page] = rows[slots >= 0].view(-1, *cache.shape[2:])

    graphs.issue(functools.partial(work, *map(on_host, (rows, cache, slots))))


@stands_in
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, cache_mode):
    assert cache_mode == "Norm"
    store(key, key_cache, slot_mapping)
    store(value, value_cache, slot_mapping)


@stands_in
def npu_kv_rmsnorm_rope_cache(kv, gamma, cos, sin, index, k_cache, ckv_cache, epsilon=1e-5, **_):
    latent = npu_rms_norm(kv[..., : len(gamma)], gamma, epsilon)[0]
    rope = npu_interleave_rope(kv[..., len(gamma) :], cos, sin)
    store(rope, k_cache, index)
    store(latent, ckv_cache, index)
    return k_cache, ckv_cache, rope, latent


def attend(query, key, value, scale):
    """One sequence, as (tokens, heads, width). The queries are its last tokens."""
    visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    heads_first = [x.float().transpose(0, 1) for x in (query, key, value)]
    out = F.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True)
    return out.transpose(0, 1)


def with_rope(x, rope):
    return on_host(x) if rope is None else torch.cat([on_host(x), on_host(rope)], -1)


@stands_in
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    num_key_value_heads,
    input_layout,
    scale=1.0,
    block_table=None,
    query_rope=None,
    key_rope=None,
    **_,
):
    """Causal. Without a block table, both lists hold the ends of the sequences."""
    assert input_layout == "TND"
    queries, keys, values = with_rope(query, query_rope), with_rope(key, key_rope), on_host(value)
    width = values.shape[2:].numel() // num_key_value_heads if block_table is not None else None
    out = query.new_zeros(*query.shape[:2], width or value.shape[-1])
    for index, (start, end) in enumerate(itertools.pairwise([0, *actual_seq_lengths])):
        if block_table is None:
            past = keys[start:end], values[start:end]
        else:
            pages, length = on_host(block_table)[index].long(), actual_seq_lengths_kv[index]
            past = [x[pages].flatten(0, 1)[:length] for x in (keys, values)]
            past = [x.flatten(1).unflatten(1, (num_key_value_heads, -1)) for x in past]
        if len(past[0]):
            on_host(out)[start:end] = attend(queries[start:end], *past, scale)
    return out, query.new_empty(0)


@stands_in
def npu_fused_infer_attention_score_v2(
    query, key, value, *, query_rope, key_rope, actual_seq_kvlen, block_table, input_layout, **rest
):
    """Latent attention's decode: one query for each sequence, and one key head."""
    assert input_layout == "BNSD_NBSD"
    out, lse = npu_fused_infer_attention_score(
        query.squeeze(2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        query_rope=query_rope.squeeze(2),
        key_rope=key_rope.transpose(1, 2),
        actual_seq_lengths=range(1, len(actual_seq_kvlen) + 1),
        actual_seq_lengths_kv=actual_seq_kvlen,
        num_key_value_heads=1,
        input_layout="TND",
        scale=rest["softmax_scale"],
        block_table=block_table,
    )
    return out.transpose(0, 1).unsqueeze(2).contiguous(), lse
