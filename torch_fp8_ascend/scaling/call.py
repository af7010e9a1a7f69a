"""The arguments of `_scaled_mm` and its relatives under one set of names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")  # a tensor, or Inductor's stand-in for one


@dataclass
class Scaling(Generic[T]):
    """The scales of one operand. v1 has no labels: its recipe follows from the shapes."""

    tensors: Sequence[T]
    labels: Sequence[int] | None = None
    swizzles: Sequence[int] = ()

    def split(self, has_blocks: bool) -> tuple[T | None, T | None]:
        """The scale that is the same all along K, and the one that changes along it."""
        first, second, *_ = *self.tensors, None, None
        return (second, first) if has_blocks else (first, None)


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
    grouped: bool = False
    offs: T | None = None

    @property
    def tensors(self) -> list[tuple[str, T | None]]:
        return [
            ("mat_a", self.a),
            ("mat_b", self.b),
            *(("scale_a", scale) for scale in self.scaling_a.tensors),
            *(("scale_b", scale) for scale in self.scaling_b.tensors),
            ("bias", self.bias),
            ("scale_result", self.scale_result),
            ("offs", self.offs),
        ]

    def map(self, function: Callable[[T], T]) -> "Call[T]":
        changes: dict[str, Any] = {}
        for name in ("a", "b", "bias", "scale_result", "offs"):
            if (tensor := getattr(self, name)) is not None:
                changes[name] = function(tensor)
        for name, scaling in (("scaling_a", self.scaling_a), ("scaling_b", self.scaling_b)):
            changes[name] = replace(scaling, tensors=[function(x) for x in scaling.tensors])
        return replace(self, **changes)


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
    bias: T | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Call[T]:
    scalings = Scaling(scale_a, recipe_a, swizzle_a), Scaling(scale_b, recipe_b, swizzle_b)
    return Call(self, mat2, *scalings, bias, None, out_dtype, contraction_dim, use_fast_accum)


def bind_grouped_v1(
    self: T, mat2: T, scale_a: T, scale_b: T, offs: T | None = None, *rest: Any, **named: Any
) -> Call[T]:
    return replace(bind_v1(self, mat2, scale_a, scale_b, *rest, **named), grouped=True, offs=offs)


def bind_grouped_v2(
    self: T,
    mat2: T,
    scale_a: Sequence[T],
    recipe_a: Sequence[int],
    swizzle_a: Sequence[int],
    scale_b: Sequence[T],
    recipe_b: Sequence[int],
    swizzle_b: Sequence[int],
    offs: T | None = None,
    *rest: Any,
    **named: Any,
) -> Call[T]:
    scales = scale_a, recipe_a, swizzle_a, scale_b, recipe_b, swizzle_b
    return replace(bind_v2(self, mat2, *scales, *rest, **named), grouped=True, offs=offs)
