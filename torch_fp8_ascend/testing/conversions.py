"""Draws calls that convert into or out of FP8. Their answers are exact."""

import random
from dataclasses import dataclass

import numpy as np
import torch

from torch_fp8_ascend.testing import data, oracle
from torch_fp8_ascend.testing.buffers import DENSE, Style, placed
from torch_fp8_ascend.testing.case import Case
from torch_fp8_ascend.testing.formats import BF16, E4M3, E8M0, FP32, Expected, rounded, values

RECIPES = ("tensorwise", "rowwise", "1x128", "128x128", "1x32")
KINDS = (
    *((op, x) for op in ("quantize", "dequantize", "quantize_with_transpose") for x in RECIPES),
    ("cast", "tensorwise"),
)


@dataclass(frozen=True)
class Conversions:
    op: str
    recipe: str
    rows: data.Sizes
    k: data.Sizes
    wide: torch.dtype = BF16
    narrow: torch.dtype = E4M3
    hard: bool = False  # every tie or code, saturation and NaN
    style: Style = DENSE

    def draw(self, rng: random.Random, kind: data.Kind = "codes") -> Case:
        shape = data.size_from(self.rows, rng), data.size_from(self.k, rng)
        op, draw = getattr(torch.ops.fp8_ascend, self.op).default, data.generator(rng)
        if self.op == "dequantize":
            codes = data.operand(self.narrow, shape, kind, rng)
            codes = (
                data.tensor_of(draw.integers(256, size=shape), self.narrow) if self.hard else codes
            )
            scales = data.grid(self.recipe, (shape[0], shape[1] + -shape[1] % 64), rng)
            product = values(codes) * oracle.per_element(values(scales), self.recipe, shape)
            scales = placed(data.pairs(scales) if self.recipe == "1x32" else scales, DENSE, rng)
            right = [Expected(rounded(product, FP32), 0.0, self.wide)]
            return Case(op, (placed(codes, self.style, rng), scales, self.wide), lambda _: right)
        wide = draw.standard_normal(shape) * 2.0 ** draw.integers(-6, 7, (shape[0], 1))
        if self.hard:  # under a scale that it decides for every element, a NaN would hide the rest
            with_nan = self.recipe != "tensorwise" or self.op == "cast"
            wide = data.hard_values(shape, self.recipe, self.narrow, with_nan, rng)
            wide[-1, :2] = (6e4, -6e4) if self.op == "cast" else wide[-1, :2]
        x = placed(data.tensor_of(wide, self.wide), self.style, rng)
        if self.op == "cast":
            scale = data.tensor_of(np.array([0.75 if self.hard else 0.125 + rng.random()]), FP32)
            right = [Expected(rounded(values(x) / scale.item(), FP32), 0.0, self.narrow)]
            return Case(op, (x, scale, self.narrow), lambda _: right)
        sources = [x] if self.op == "quantize" else [x, x.t()]
        right = [part for one in sources for part in quantized(one, self.recipe, self.narrow)]
        return Case(op, (x, self.recipe, self.narrow), lambda _: right)


def quantized(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> list[Expected]:
    """What `quantize` must give."""
    codes, scales = oracle.quantize(x, recipe, dtype)
    if recipe != "1x32":
        return [Expected(codes, 0.0, dtype), Expected(scales, 0.0, FP32)]
    zeros = np.full((*scales.shape[:-1], scales.shape[-1] % 2), 2.0**-127)  # to fill the last pair
    scales = np.concatenate([scales, zeros], -1).reshape(*scales.shape[:-1], -1, 2)
    return [Expected(codes, 0.0, dtype), Expected(scales, 0.0, E8M0)]
