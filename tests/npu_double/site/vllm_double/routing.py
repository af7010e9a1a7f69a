"""Stand-ins for CANN's router, and for the ops that move tokens to their experts and back."""

import torch
import torch.distributed as dist

from vllm_double.ops import stands_in


@stands_in
def npu_moe_gating_top_k(
    x, k, bias=None, group_count=1, renorm=0, norm_type=0, routed_scaling_factor=1.0, **_
):
    assert group_count == 1
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    ids = (scores if bias is None else scores + bias).topk(k).indices
    weights = scores.gather(1, ids)
    if renorm or norm_type:
        weights = weights / weights.sum(-1, keepdim=True)
    return (weights * routed_scaling_factor).to(x.dtype), ids.int(), scores


def of_all_ranks(x):
    gathered = x.new_empty(dist.get_world_size() * len(x), *x.shape[1:])
    dist.all_gather_into_tensor(gathered, x.contiguous())
    return gathered


@stands_in
def npu_moe_distribute_dispatch_v2(
    x, expert_ids, ep_world_size, ep_rank_id, moe_expert_num, expert_token_nums_type=1, **rest
):
    """This rank's tokens, sorted by expert. The rows after them hold NaN, for any old memory."""
    assert ep_world_size == dist.get_world_size() and not rest.get("quant_mode")
    held = moe_expert_num // ep_world_size
    ids = of_all_ranks(expert_ids).flatten() - ep_rank_id * held
    ids, order = ids.where((ids >= 0) & (ids < held), held).sort(stable=True)
    rows = of_all_ranks(x)[order // expert_ids.shape[1]].where(ids[:, None] < held, torch.nan)
    counts = (ids[:, None] == torch.arange(held, device=x.device)).sum(0)
    groups = counts if expert_token_nums_type else counts.cumsum(0)
    unused = x.new_empty(0)
    return rows, unused, order, groups, counts, unused, unused


@stands_in
def npu_moe_distribute_combine_v2(
    expand_x, expert_ids, assist_info_for_combine, ep_send_counts, expert_scales, ep_rank_id, **_
):
    is_token = torch.arange(len(expand_x), device=expand_x.device) < ep_send_counts.sum()
    rows = expand_x.float().where(is_token[:, None], 0)[assist_info_for_combine.argsort()]
    dist.all_reduce(rows)
    own = rows.view(-1, *expert_ids.shape, rows.shape[1])[ep_rank_id]
    return (own * expert_scales[..., None]).sum(1).to(expand_x.dtype)


# Only CANN's ops read the name of a group, and their stand-ins use the whole world.
dist.ProcessGroupGloo.get_hccl_comm_name = lambda *_: "world"
