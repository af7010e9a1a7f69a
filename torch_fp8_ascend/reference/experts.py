"""A mixture of experts and its gradients, in plain torch ops."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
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


@dataclass
class SortedMixture:
    """The pairs of a token and an expert, sorted by expert. Those of other ranks come last.

    Their rows may hold anything, and no step mixes two rows before `_unsorted` has cleared them.
    """

    mixture: Mixture
    x: torch.Tensor
    first: Projection
    second: Projection
    topk_weights: torch.Tensor
    topk_ids: torch.Tensor

    def __post_init__(self) -> None:
        ids, experts = self.topk_ids.flatten(), self.mixture.experts
        self.is_routed = (ids >= 0) & (ids < experts)
        # An NPU sorts integers on its slow AI CPU, and CANN lists no searchsorted for a 950.
        keys, self.order = torch.where(self.is_routed, ids, experts).float().sort(stable=True)
        each = torch.arange(experts, dtype=torch.float32, device=ids.device)
        self.offs = (keys <= each[:, None]).sum(1, dtype=torch.int32)
        self.tokens = self.order // self.mixture.top_k
        self.weights = self.topk_weights.flatten()[self.order, None].float()

    def output(self) -> torch.Tensor:
        hidden = self._first_half()[2]
        return self._by_token(self.product(hidden, self.second) * self.weights)

    def gradients(self, grad: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Of x and of `topk_weights`. Rounding to FP8 counts as exact."""
        act_fn, act_fn_backward = ACT_FNS[self.mixture.act_fn]
        gate, up, hidden = (x.float() for x in self._first_half())
        unweighted = self.product(grad.float()[self.tokens], self.second, backward=True)
        of_weights = self._unsorted((unweighted * hidden).sum(1, keepdim=True))
        of_gated = unweighted * self.weights
        of_both = torch.cat([act_fn_backward(of_gated * up, gate), of_gated * act_fn(gate)], 1)
        of_x = self._by_token(self.product(of_both, self.first, backward=True))
        return of_x, of_weights.view(self.topk_weights.shape).to(self.topk_weights.dtype)

    def product(self, rows: torch.Tensor, of: Projection, backward: bool = False) -> torch.Tensor:
        return plain_product(rows, of.weight, of.scale, self.offs, self.mixture.recipe, backward)

    def through_fp8(self, rows: torch.Tensor, static: torch.Tensor | None) -> torch.Tensor:
        """In fp32, the values that these rows have once they are quantised."""
        recipe = self.mixture.input_recipe
        if static is None:
            return reference.dequantize(*reference.quantize(rows, recipe, _E4M3), recipe)
        scale = static.reshape(1, 1)
        return codecs.decode(reference.cast(rows, scale, _E4M3), _E4M3) * scale

    def _first_half(self) -> tuple[torch.Tensor, ...]:
        """Gate, up, and the second GEMM's input."""
        rows = self._input(self.x, self.first)[self.tokens]
        gate, up = self.product(rows, self.first).to(self.x.dtype).chunk(2, 1)
        return gate, up, self._input(ACT_FNS[self.mixture.act_fn][0](gate) * up, self.second)

    def _input(self, rows: torch.Tensor, of: Projection) -> torch.Tensor:
        is_wide = self.mixture.activations == "weight_only"
        return rows.float() if is_wide else self.through_fp8(rows, of.input_scale)

    def _unsorted(self, rows: torch.Tensor) -> torch.Tensor:
        rows = torch.empty_like(rows).index_put_((self.order,), rows)
        return torch.where(self.is_routed[:, None], rows, 0)

    def _by_token(self, rows: torch.Tensor) -> torch.Tensor:
        pairs = self._unsorted(rows.to(self.x.dtype)).unflatten(0, self.topk_ids.shape)
        return pairs.float().sum(1).to(self.x.dtype)


def plain_product(
    rows: torch.Tensor,
    weight: torch.Tensor,
    scale: torch.Tensor,
    offs: torch.Tensor,
    recipe: Recipe,
    backward: bool,
) -> torch.Tensor:
    """Each expert's rows by its weight, transposed unless `backward`. This waits for the device."""
    out = rows.new_zeros(len(rows), weight.shape[2 if backward else 1])
    for expert, (start, stop) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        if start < stop:
            own = scale if recipe is Recipe.TENSORWISE else scale[expert]
            wide = reference.dequantize(weight[expert], own, recipe)
            # `out` also keeps autocast away.
            torch.mm(rows[start:stop], wide if backward else wide.t(), out=out[start:stop])
    return out
