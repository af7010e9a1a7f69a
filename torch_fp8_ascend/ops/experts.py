"""`fused_experts`: the MLPs of a mixture of experts, from the router's choice to the output."""

from typing import Any

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend import backends
from torch_fp8_ascend.ops.library import define
from torch_fp8_ascend.ops.shortcut import is_plain_eager
from torch_fp8_ascend.runtime import experts
from torch_fp8_ascend.runtime.experts import Arguments
from torch_fp8_ascend.scaling.layers import read_mixture
from torch_fp8_ascend.scaling.quantization import recipe_name

_OPS = torch.ops.fp8_ascend
_ARGUMENTS = (
    "Tensor x, Tensor w13, Tensor w13_scale, Tensor w2, Tensor w2_scale, Tensor topk_weights, "
    "Tensor topk_ids, str recipe, str act_fn, str activations, Tensor? w13_input_scale, "
    "Tensor? w2_input_scale"
)
Pair = tuple[torch.Tensor, torch.Tensor]


def fused_experts(
    x: torch.Tensor,
    w13: torch.Tensor,
    w13_scale: torch.Tensor,
    w2: torch.Tensor,
    w2_scale: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    *,
    recipe: str | ScalingType = "128x128",
    act_fn: str = "silu",
    activations: str = "dynamic",
    w13_input_scale: torch.Tensor | None = None,
    w2_input_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """For each token, the sum over its experts of weight * down(act_fn(gate(x)) * up(x)).

    x is (T, H), w13 is (E, 2I, H) with the gate's rows first, and w2 is (E, H, I). Scales are as
    `quantize` gives them for those stacks. `topk_weights` and `topk_ids` are (T, top_k), and an id
    outside 0..E-1 adds nothing. `activations` is as for `linear`. x and `topk_weights` get
    gradients.
    """
    tensors = x, w13, w13_scale, w2, w2_scale, topk_weights, topk_ids
    args = *tensors, recipe_name(recipe), act_fn, activations, w13_input_scale, w2_input_scale
    if torch.is_grad_enabled() and (x.requires_grad or topk_weights.requires_grad):
        return _StraightThrough.apply(*args)
    if is_plain_eager(*args) and not torch.is_grad_enabled():
        return _forward(*args)
    return _OPS.fused_experts.default(*args)


class _StraightThrough(torch.autograd.Function):
    """The gradients of the mixture with dequantised weights. Rounding to FP8 counts as exact."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> torch.Tensor:
        ctx.save_for_backward(*args[:7], *args[10:])
        ctx.words = args[7:10]
        return _OPS.fused_experts.default(*args)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        of_x, of_weights = _OPS.fused_experts_backward(grad, *saved[:7], *ctx.words, *saved[7:])
        return of_x, None, None, None, None, of_weights, *[None] * 6


def _forward(*args: Any) -> torch.Tensor:
    return experts.fused_experts(backends.require_target(args[0].device), Arguments(*args))


def _fake_forward(*args: Any) -> torch.Tensor:
    read_mixture(*args)
    return args[0].new_empty(args[0].shape)


def _backward(grad: torch.Tensor, *args: Any) -> Pair:
    return experts.gradients(grad, Arguments(*args))


def _fake_backward(grad: torch.Tensor, *args: Any) -> Pair:
    return args[0].new_empty(args[0].shape), args[5].new_empty(args[5].shape)


define(f"fused_experts({_ARGUMENTS}) -> Tensor", _forward, _fake_forward)
define(
    f"fused_experts_backward(Tensor grad, {_ARGUMENTS}) -> (Tensor, Tensor)",
    _backward,
    _fake_backward,
)
