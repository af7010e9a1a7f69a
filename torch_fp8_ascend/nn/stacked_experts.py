"""transformers' stacked experts: how to know them, and the FP8 module that takes their place."""

from typing import Any

import torch
import torch.nn.functional as F

from torch_fp8_ascend.nn.experts import Experts
from torch_fp8_ascend.nn.module import Device
from torch_fp8_ascend.nn.quantizing import quantize_weight
from torch_fp8_ascend.nn.scheme import Scheme
from torch_fp8_ascend.reference.experts import ACT_FNS

# Our names for the stacks of a mixture, and transformers'.
STACKS = {"w13": "gate_up_proj", "w2": "down_proj"}


class StackedExperts(Experts):
    """`Experts` with transformers' order of arguments."""

    _wide_keys = STACKS

    @classmethod
    def like(cls, module: Any, scheme: Scheme, device: Device = "meta") -> "StackedExperts":
        """An empty stand-in for experts against which `obstacle` has nothing."""
        count, hidden, intermediate = weights(module)[1].shape
        options = {"recipe": scheme.recipe, "activations": scheme.activations}
        return cls(count, hidden, intermediate, device, act_fn=_act_fn(module) or "", **options)

    @classmethod
    def of(
        cls,
        module: Any,
        scheme: Scheme,
        w13_input_scale: torch.Tensor | None,
        w2_input_scale: torch.Tensor | None,
    ) -> "StackedExperts":
        """The same experts, quantised."""
        new, (w13, w2) = cls.like(module, scheme), weights(module)
        new.w13, new.w13_scale = quantize_weight(w13, scheme.recipe)
        new.w2, new.w2_scale = quantize_weight(w2, scheme.recipe)
        new.w13_input_scale, new.w2_input_scale = w13_input_scale, w2_input_scale
        new._lay_out()
        return new

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        return super().forward(hidden_states, top_k_weights, top_k_index)


def is_stacked(module: torch.nn.Module) -> bool:
    """Whether its class has transformers' decorator `use_experts_implementation`."""
    return all(hasattr(module, name) for name in ("_apply_gate", "has_gate", "is_transposed"))


def weights(module: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the wide weights, as `w13` and `w2`."""
    w13, w2 = module.gate_up_proj.detach(), module.down_proj.detach()
    return (w13.mT, w2.mT) if module.is_transposed else (w13, w2)


def first_matrix(module: Any) -> torch.Tensor:
    """The (N, K) weight that the first expert applies to its input."""
    matrix = (module.gate_up_proj if module.has_gate else module.up_proj).detach()[0]
    return matrix.t() if module.is_transposed else matrix


def gemm_inputs(
    module: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> list[torch.Tensor]:
    """The rows that reach `w13`, and those that reach `w2`, in this call of the wide experts."""
    gated = [
        module._apply_gate(F.linear(hidden_states[(top_k_index == expert).any(1)], matrix))
        for expert, matrix in enumerate(weights(module)[0])
    ]
    return [hidden_states, torch.cat(gated)]


def obstacle(module: Any) -> str | None:
    """Why `fused_experts` cannot compute what these stacked experts do, if it cannot."""
    if not module.has_gate:
        return "the experts have no gate"
    if module.has_bias:
        return "the experts have biases"
    if module.state_dict().keys() != {*STACKS.values()} or getattr(
        module, "has_post_expert_norm", False
    ):
        return "the experts hold more than their two projections"
    if _act_fn(module) is None:
        return "the experts' gate is not a plain SiLU, GELU or ReLU"
    return None


def _act_fn(module: Any) -> str | None:
    """Found by trying the gate, since a model may override it. The large values show a clamp."""
    sizes = torch.logspace(-2, 4, 25, dtype=torch.float32, device="cpu")
    values = torch.cat([-sizes, sizes])
    gate, up = torch.meshgrid(values, values, indexing="ij")
    got = module._apply_gate(torch.cat([gate, up], -1)) / up
    fits = (x for x, (act, _) in ACT_FNS.items() if torch.allclose(got, act(gate), atol=2e-5))
    return next(fits, None)
