"""A linear layer with frozen FP8 weights."""

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend.nn.module import Device, Fp8Module
from torch_fp8_ascend.ops.linear import linear


class Linear(Fp8Module):
    """x @ (weight * weight_scale).T + bias, in x's dtype. x and the bias get gradients.

    `activations` says how x reaches FP8: "dynamic" takes its scales from x, "static" uses
    `input_scale`, and "weight_only" leaves x as it is. `dtype` is the bias's. A new layer holds
    zeros until `load_state_dict` fills it; `convert` and `load_checkpoint` make filled ones.
    """

    weight: torch.Tensor
    weight_scale: torch.Tensor
    input_scale: torch.Tensor | None
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | ScalingType = "rowwise",
        activations: str = "dynamic",
    ) -> None:
        super().__init__(recipe, activations)
        self.in_features, self.out_features = in_features, out_features
        self._add_weight("weight", "input_scale", (out_features, in_features), device)
        offsets = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", torch.nn.Parameter(offsets) if bias else None)
        self._lay_out()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {self._scheme()}"
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(
            x,
            self.weight,
            self.weight_scale,
            self.bias,
            recipe=self.recipe,
            activations=self.activations,
            input_scale=self.input_scale,
        )
