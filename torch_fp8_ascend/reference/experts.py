"""A mixture of experts in plain torch ops, expert by expert. This waits for the device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from torch_fp8_ascend.reference import codecs
from torch_fp8_ascend.reference import quantize as reference
from torch_fp8_ascend.scaling.layers import Mixture
from torch_fp8_ascend.scaling.recipes import Recipe

_E4M3 = torch.float8_e4m3fn
_ATEN = torch.ops.aten
# Each function, and its gradient from that of its result and from its argument.
ACT_FNS: dict[str, tuple[Callable[..., torch.Tensor], ...]] = {
    "silu": (F.silu, _ATEN.silu_backward),
    "gelu": (F.gelu, _ATEN.gelu_backward),
    "gelu_tanh": tuple(partial(x, approximate="tanh") for x in (F.gelu, _ATEN.gelu_backward)),
    "relu": (F.relu, partial(_ATEN.threshold_backward, threshold=0)),
}


class Projection(NamedTuple):
    """For one of the two GEMMs: the stacked weights, their scales, and any static input scale."""

    weight: torch.Tensor
    scale: torch.Tensor
    input_scale: torch.Tensor | None


def experts(
    mixture: Mixture,
    x: torch.Tensor,
    first: Projection,
    second: Projection,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
) -> torch.Tensor:
    pairs = x.new_zeros(mixture.pairs, mixture.hidden)
    for expert, chosen in _routed(mixture, topk_ids):
        run = _mlp(mixture, x[chosen // mixture.top_k], first, second, expert)
        pairs[chosen] = (run.result * topk_weights.flatten()[chosen, None]).to(x.dtype)
    return _by_token(mixture, pairs)


def gradients(
    mixture: Mixture,
    grad: torch.Tensor,
    x: torch.Tensor,
    first: Projection,
    second: Projection,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of x and of `topk_weights`. Rounding to FP8 counts as exact."""
    of_pairs = x.new_zeros(mixture.pairs, mixture.hidden)
    of_weights = topk_weights.new_zeros(mixture.pairs)
    act_fn, act_fn_backward = ACT_FNS[mixture.act_fn]
    for expert, chosen in _routed(mixture, topk_ids):
        tokens = chosen // mixture.top_k
        run, own = _mlp(mixture, x[tokens], first, second, expert), grad[tokens].float()
        of_weights[chosen] = (own * run.result).sum(1).to(of_weights.dtype)
        of_gated = _mm(own * topk_weights.flatten()[chosen, None], run.w2)
        gate, up = run.gate.float(), run.up.float()
        of_both = torch.cat([act_fn_backward(of_gated * up, gate), of_gated * act_fn(gate)], 1)
        of_pairs[chosen] = _mm(of_both, run.w13).to(x.dtype)
    return _by_token(mixture, of_pairs), of_weights.view(topk_weights.shape)


def _routed(mixture: Mixture, topk_ids: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    """Each expert that has tokens, and its places in the flattened ids."""
    ids = topk_ids.flatten().cpu()
    for expert in ids[(ids >= 0) & (ids < mixture.experts)].unique().tolist():
        yield expert, (ids == expert).nonzero().flatten().to(topk_ids.device)


def _by_token(mixture: Mixture, pairs: torch.Tensor) -> torch.Tensor:
    by_token = pairs.view(mixture.tokens, mixture.top_k, mixture.hidden)
    return by_token.float().sum(1).to(pairs.dtype)


class _Run(NamedTuple):
    """One expert's fp32 weights, and what it makes of its tokens."""

    w13: torch.Tensor
    w2: torch.Tensor
    gate: torch.Tensor
    up: torch.Tensor
    result: torch.Tensor


def _mlp(
    mixture: Mixture, rows: torch.Tensor, first: Projection, second: Projection, expert: int
) -> _Run:
    is_shared = mixture.recipe is Recipe.TENSORWISE
    w13, w2 = (
        reference.dequantize(weight[expert], scale if is_shared else scale[expert], mixture.recipe)
        for weight, scale, _ in (first, second)
    )
    gate, up = _mm(_rounded(mixture, rows, first.input_scale), w13.t()).to(rows.dtype).chunk(2, 1)
    gated = ACT_FNS[mixture.act_fn][0](gate) * up
    return _Run(w13, w2, gate, up, _mm(_rounded(mixture, gated, second.input_scale), w2.t()))


def _mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.mm(a, b, out=a.new_empty(len(a), b.shape[1]))  # `out` keeps autocast away


def _rounded(mixture: Mixture, rows: torch.Tensor, static: torch.Tensor | None) -> torch.Tensor:
    """In fp32, the values that a GEMM takes these rows for."""
    recipe = mixture.input_recipe
    if mixture.activations == "weight_only":
        return rows.float()
    if static is None:
        return reference.dequantize(*reference.quantize(rows, recipe, _E4M3), recipe)
    scale = static.reshape(1, 1)
    return codecs.decode(reference.cast(rows, scale, _E4M3), _E4M3) * scale
