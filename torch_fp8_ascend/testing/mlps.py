"""Draws the first half of an MLP: a GEMM, its activation, and the next GEMM's cast."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from torch_fp8_ascend.testing import layers, oracle
from torch_fp8_ascend.testing.case import Case
from torch_fp8_ascend.testing.formats import Expected, assert_between, values
from torch_fp8_ascend.testing.gemms import Gemms


@dataclass(frozen=True)
class Mlps:
    gemm: Gemms
    gated: bool  # the GEMM's two halves are gate and up
    recipe: str | None  # of the result
    narrow: torch.dtype = torch.float8_e4m3fn

    def __str__(self) -> str:
        return f"Mlps({self.gemm}, {self.gated}, {self.recipe}, {self.narrow})"

    def draw(self, rng: random.Random) -> Case:
        """Its answer is that of the GEMM alone. `check` follows the rest."""
        case = self.gemm.draw(rng, "coarse")
        return replace(case, op=lambda *args: self.finish(case.op(*args)))

    def finish(self, hidden: torch.Tensor) -> Any:
        if self.gated:
            gate, up = hidden.chunk(2, -1)
            hidden = torch.nn.functional.silu(gate) * up
        if self.recipe is None:
            return hidden
        return torch.ops.fp8_ascend.quantize(hidden, self.recipe, self.narrow)

    def check(self, case: Case, results: Sequence[torch.Tensor]) -> None:
        (product,) = case.answer(results[0].device)
        interval, got = product.ends(), values(results[0])
        if self.gated:
            both = product.value, np.broadcast_to(product.error, product.value.shape)
            halves = zip(*(np.hsplit(x, 2) for x in both), strict=True)
            gate, up = (Expected(value, error, product.dtype) for value, error in halves)
            interval = layers.gated(gate, up, "silu")
        if self.recipe:
            interval = layers.quantized(interval, self.recipe, dtype=self.narrow)
            grid = values(results[1]).reshape(len(got), -1)
            got = got * oracle.per_element(grid, self.recipe, got.shape)
        assert_between(got, *interval)
