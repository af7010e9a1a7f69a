"""The arguments of `_scaled_mm` and `_scaled_mm_v2` under one set of names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

T = TypeVar("T")  # a tensor, or Inductor's stand-in for one


@dataclass
class Scaling(Generic[T]):
    """The scales of one operand. v1 has no labels: its recipe follows from the shapes."""

    tensors: Sequence[T]
    labels: Sequence[int] | None = None
    swizzles: Sequence[int] = ()


@dataclass
class Call(Generic[T]):
    a: T
    b: T
    scaling_a: Scaling[T]
    scaling_b: Scaling[T]
    bias: T | None
    scale_result: T | None
    out_dtype: torch.dtype | None
    contraction_dim: Sequence[int]
    fast_accum: bool


# The dispatcher omits trailing arguments that equal their defaults, so these repeat the schemas'.
def bind_v1(
    self: T,
    mat2: T,
    scale_a: T,
    scale_b: T,
    bias: T | None = None,
    scale_result: T | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Call[T]:
    scalings = Scaling([scale_a]), Scaling([scale_b])
    return Call(self, mat2, *scalings, bias, scale_result, out_dtype, (), use_fast_accum)


def bind_v2(
    self: T,
    mat2: T,
    scale_a: Sequence[T],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[T],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    bias: T | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Call[T]:
    scalings = Scaling(scale_a, recipe_a, swizzle_a), Scaling(scale_b, recipe_b, swizzle_b)
    return Call(self, mat2, *scalings, bias, None, out_dtype, contraction_dim, use_fast_accum)
