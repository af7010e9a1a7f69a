"""Plain-torch stand-ins for the CANN ops that vllm-ascend calls around the quantised layers."""

import warnings

import torch
import torch.nn.functional as F

library = torch.library.Library("npu", "IMPL")


def stands_in(function):
    """For the op `npu::<name>`. The function takes the arguments that it reads, by their names."""
    op = getattr(torch.ops.npu, function.__name__).default
    names = [argument.name for argument in op._schema.arguments]

    def kernel(*args, **kwargs):
        return function(**dict(zip(names, args, strict=False)), **kwargs)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # one for each kernel replaced
        library.impl(op, kernel, "PrivateUse1", allow_override=True)
    return function


@stands_in
def npu_rms_norm(input, gamma, epsilon=1e-6):
    x = input.float()
    rstd = (x.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (x * rstd * gamma).to(input.dtype), rstd


@stands_in
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    return *npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2


@stands_in
def npu_swiglu(input, dim=-1):
    gate, up = input.float().chunk(2, dim)
    return (F.silu(gate) * up).to(input.dtype)


@stands_in
def npu_transpose_batchmatmul(input, weight, perm_x1=(0, 1, 2), perm_y=(1, 0, 2)):
    return torch.bmm(input.permute(perm_x1), weight).permute(perm_y).contiguous()


@stands_in
def npu_interleave_rope(x, cos, sin):
    even, odd = x.float()[..., ::2], x.float()[..., 1::2]
    return (torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin).to(x.dtype)


@stands_in
def npu_top_k_top_p(logits, p=None, k=None):
    ranked, order = logits.sort(-1, descending=True)
    if k is not None:
        ranked = ranked.where(ranked >= ranked.gather(1, k.long()[:, None] - 1), -torch.inf)
    if p is not None:
        chances = ranked.float().softmax(-1)
        ranked = ranked.where(chances.cumsum(-1) - chances < p[:, None], -torch.inf)
    return logits.scatter(1, order, ranked)
