"""An FP8 module that is to be loaded: what it replaces, and what it is made of."""

from dataclasses import dataclass
from typing import Any

import torch

from torch_fp8_ascend.nn.checkpoint.assembly import Assembly
from torch_fp8_ascend.nn.experts import Experts
from torch_fp8_ascend.nn.linear import Linear
from torch_fp8_ascend.nn.module import Fp8Module
from torch_fp8_ascend.nn.scheme import Scheme
from torch_fp8_ascend.nn.stacked_experts import StackedExperts
from torch_fp8_ascend.nn.surgery import Names


@dataclass
class Layer:
    old: Any
    names: Names
    scheme: Scheme
    parts: dict[str, Assembly]  # by the names of the module's weights
    key: str  # tied layers have the same

    def blank(self) -> Fp8Module:
        """The module, on the meta device and with no bias yet."""
        options: Any = {"recipe": self.scheme.recipe, "activations": self.scheme.activations}
        if "weight" in self.parts:
            n, k = self.parts["weight"].shape
            return Linear(k, n, bias=False, device="meta", **options)
        if not isinstance(self.old, Experts):
            return StackedExperts.like(self.old, self.scheme)
        count, hidden, intermediate = self.parts["w2"].shape
        return type(self.old)(
            count, hidden, intermediate, "meta", act_fn=self.old.act_fn, **options
        )

    def read(self, device: torch.device) -> dict[str, torch.Tensor | None]:
        """The module's buffers."""
        buffers: dict[str, torch.Tensor | None] = {}
        for name, part in self.parts.items():
            buffers[name], buffers[f"{name}_scale"] = part.read(self.scheme.recipe, device)
            scale = part.read_input_scale() if self.scheme.activations == "static" else None
            buffers[input_scale_name(name)] = None if scale is None else scale.to(device)
        return buffers


def input_scale_name(weight_name: str) -> str:
    return "input_scale" if weight_name == "weight" else f"{weight_name}_input_scale"
