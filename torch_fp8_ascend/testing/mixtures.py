"""Draws calls of `fused_experts`, and of its GEMM in fp32."""

import random
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from torch_fp8_ascend.testing import data, layers
from torch_fp8_ascend.testing.buffers import DENSE, Style, placed, raw
from torch_fp8_ascend.testing.case import Case
from torch_fp8_ascend.testing.formats import BF16, E4M3, FP32

# "uneven" gives the last expert every token, the first none, and other ranks some.
Routing = Literal["uneven", "random", "one expert", "other ranks"]
OVERFLOWING_GAIN = 96  # too much for a tile that folds, and not for the result
_STATIC_SCALES = 0.75 * 2.0**-10, 0.02


@dataclass(frozen=True)
class Mixtures:
    tokens: int
    top_k: int
    experts: int
    hidden: int
    intermediate: int
    recipe: str = "128x128"
    act_fn: str = "silu"
    activations: str = "dynamic"
    dtypes: tuple[torch.dtype, ...] = (BF16, E4M3, FP32, torch.int64)  # x, weights, router, ids
    styles: tuple[Style, ...] = (DENSE, DENSE)  # of the two weights
    routing: Routing = "uneven"
    folded: bool = False  # a weight times its scale may be rounded to bf16
    gain: int = 0  # the second weight's scales are larger by two to this power

    def draw(self, rng: random.Random, kind: data.Kind = "coarse") -> Case:
        """With coarse data the first GEMM is exact, which keeps the bound on the whole tight."""
        wide, narrow, of_router, of_ids = self.dtypes
        experts, hidden, inner = self.experts, self.hidden, self.intermediate
        weights: list[torch.Tensor] = []
        for shape, style in zip(((2 * inner, hidden), (hidden, inner)), self.styles, strict=True):
            weights += _stack(self.recipe, narrow, (experts, *shape), style, kind, rng)
        if self.folded and kind == "coarse" and self.recipe != "1x32":
            for scale in weights[1::2]:  # so short that folding them rounds nothing
                scale.mul_(32).round_().div_(32)
        if self.gain:
            _magnify(weights[3], self.gain)
        ids = torch.from_numpy(self._ids(rng)).to(of_ids)
        router = data.tensor_of(data.generator(rng).uniform(0.125, 1, ids.shape), of_router)
        static = [
            data.tensor_of(np.array([[x]]), FP32) if self.activations == "static" else None
            for x in _STATIC_SCALES
        ]
        x = placed(data.tensor_of(self._inputs(kind, rng), wide), DENSE, rng)
        args: Any = x, *weights, router, ids, self.recipe, self.act_fn, self.activations, *static
        how: Any = {"exact": kind == "coarse", "folded": self.folded and kind != "coarse"}
        return Case(
            torch.ops.fp8_ascend.fused_experts.default,
            args,
            lambda device: [layers.mixture(*args, **how, device=device)],
        )

    def _inputs(self, kind: data.Kind, rng: random.Random) -> np.ndarray:
        """Small enough that gates fall where an activation bends. Coarse ones quantise exactly."""
        draw, shape = data.generator(rng), (self.tokens, self.hidden)
        x = draw.integers(-4, 5, shape) / 2 if kind == "coarse" else draw.standard_normal(shape)
        x[:, ::32] = draw.choice((-3.5, 3.5), x[:, ::32].shape)
        sizes = 2.0 ** draw.integers(-5, -2, (self.tokens, self.hidden // 128 + 1))
        return (
            x
            * sizes.repeat(128, 1)[:, : self.hidden]
            * (1 if self.recipe == "1x32" and self.activations == "dynamic" else 0.75)
        )

    def _ids(self, rng: random.Random) -> np.ndarray:
        draw, shape, last = data.generator(rng), (self.tokens, self.top_k), self.experts - 1
        if self.routing == "random":
            return draw.integers(self.experts, size=shape)
        if self.routing == "one expert":
            return np.full(shape, last // 2)
        absent = -1, self.experts, 2**31 - 1
        if self.routing == "other ranks":
            return draw.choice(absent, shape)
        ids = draw.choice([*absent, *range(1, last), *range(1, last)], shape)
        ids[np.arange(self.tokens), draw.integers(self.top_k, size=self.tokens)] = last
        return ids


def draw_product(
    recipe: str, dtype: torch.dtype, style: Style, backward: bool, rows: int, rng: random.Random
) -> Case:
    """Arguments with no op: rows, weights, scales and offsets. The second expert is idle."""
    stack = _stack(recipe, dtype, (3, 272, 176), style, "codes", rng)
    x = placed(data.operand(FP32, (5 + rows, 272 if backward else 176), "normal", rng), DENSE, rng)
    args = x, *stack, torch.tensor([5, 5, 5 + rows], dtype=torch.int32, device="cpu")
    return Case(None, args, lambda _: [layers.experts_product(*args, recipe, backward)])


def _magnify(scale: torch.Tensor, exponent: int) -> None:
    if scale.dtype == FP32:
        scale.mul_(2.0**exponent)
    else:
        raw(scale).add_(exponent)


def _stack(
    recipe: str,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    style: Style,
    kind: data.Kind,
    rng: random.Random,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The experts' weights and their scales."""
    weights = placed(data.operand(dtype, shape, kind, rng), style, rng, rows=1)
    grid = data.grid(recipe, (*shape[:2], shape[2] + -shape[2] % 64), rng, range(124, 128))
    return weights, placed(data.pairs(grid) if recipe == "1x32" else grid, DENSE, rng)
