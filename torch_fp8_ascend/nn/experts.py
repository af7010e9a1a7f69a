"""The experts of a mixture, with frozen FP8 weights."""

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend.nn.module import Device, Fp8Module
from torch_fp8_ascend.ops.experts import fused_experts
from torch_fp8_ascend.scaling.errors import check_choice
from torch_fp8_ascend.scaling.layers import ACTIVATION_FUNCTIONS


class Experts(Fp8Module):
    """The module around `fused_experts`. A new one holds zeros until `load_state_dict` fills it.

    `w13` is (E, 2I, H) with the gate's rows first, and `w2` is (E, H, I). `recipe` and
    `activations` mean what they do for `Linear`.
    """

    w13: torch.Tensor
    w13_scale: torch.Tensor
    w13_input_scale: torch.Tensor | None
    w2: torch.Tensor
    w2_scale: torch.Tensor
    w2_input_scale: torch.Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: Device = None,
        *,
        recipe: str | ScalingType = "128x128",
        act_fn: str = "silu",
        activations: str = "dynamic",
    ) -> None:
        super().__init__(recipe, activations)
        check_choice("act_fn", act_fn, ACTIVATION_FUNCTIONS)
        self.num_experts, self.hidden_size = num_experts, hidden_size
        self.intermediate_size, self.act_fn = intermediate_size, act_fn
        self._add_weight(
            "w13", "w13_input_scale", (num_experts, 2 * intermediate_size, hidden_size), device
        )
        self._add_weight(
            "w2", "w2_input_scale", (num_experts, hidden_size, intermediate_size), device
        )
        self._lay_out()

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, act_fn={self.act_fn!r}, {self._scheme()}"
        )

    def forward(
        self, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor
    ) -> torch.Tensor:
        return fused_experts(
            x,
            self.w13,
            self.w13_scale,
            self.w2,
            self.w2_scale,
            topk_weights,
            topk_ids,
            recipe=self.recipe,
            act_fn=self.act_fn,
            activations=self.activations,
            w13_input_scale=self.w13_input_scale,
            w2_input_scale=self.w2_input_scale,
        )
