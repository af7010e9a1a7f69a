"""transformers' stacked experts: how to know them, and the FP8 module that takes their place."""

from typing import Any

import torch
import torch.nn.functional as F

from torch_fp8_ascend.nn.experts import Experts
from torch_fp8_ascend.nn.module import Device
from torch_fp8_ascend.nn.scheme import Scheme

_ACT_FNS: dict[str, Any] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
}


class StackedExperts(Experts):
    """`Experts` with transformers' order of arguments."""

    @classmethod
    def like(cls, module: Any, scheme: Scheme, device: Device = "meta") -> "StackedExperts":
        """An empty stand-in for experts against which `obstacle` has nothing."""
        count, hidden, intermediate = weights(module)[1].shape
        options = {"recipe": scheme.recipe, "activations": scheme.activations}
        return cls(count, hidden, intermediate, device, act_fn=_act_fn(module) or "", **options)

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


def obstacle(module: Any) -> str | None:
    """Why `fused_experts` cannot compute what these stacked experts do, if it cannot."""
    if not module.has_gate:
        return "the experts have no gate"
    if module.has_bias:
        return "the experts have biases"
    if module.state_dict().keys() != {"gate_up_proj", "down_proj"} or getattr(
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
    fits = (name for name, act in _ACT_FNS.items() if torch.allclose(got, act(gate), atol=2e-5))
    return next(fits, None)
