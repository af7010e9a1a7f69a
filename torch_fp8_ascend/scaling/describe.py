"""Checks a call and reads it into the one description that eager, fake and Inductor share."""

from dataclasses import dataclass

import torch

from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.errors import ScaledMMError, check_devices, check_dtype
from torch_fp8_ascend.scaling.formats import FP4, FP8_DTYPES, OUTPUT_DTYPES, WIDE_DTYPES
from torch_fp8_ascend.scaling.groups import Groups, read_groups
from torch_fp8_ascend.scaling.layouts import Grid, Side
from torch_fp8_ascend.scaling.matching import read_grids
from torch_fp8_ascend.scaling.recipes import Recipe, Shape
from torch_fp8_ascend.scaling.sizes import MAX_DIMENSION, holds, require_shape


@dataclass(frozen=True)
class Operand:
    dtype: torch.dtype
    k_dim: int  # of its matrices: the dimension that is summed over
    grid: Grid

    @property
    def recipe(self) -> Recipe:
        return self.grid.recipe


@dataclass(frozen=True)
class Gemm:
    """out[M, N] = (A * scale_a) @ (B * scale_b) + bias, summed over K."""

    m: int
    n: int
    k: int  # in elements, of which an FP4 operand has two to a byte
    a: Operand
    b: Operand
    out_dtype: torch.dtype
    fast_accum: bool
    groups: Groups | None = None

    @property
    def recipe(self) -> str:
        a, b = self.a.recipe.value, self.b.recipe.value
        return a if a == b else f"{a} by {b}"

    @property
    def span(self) -> int:
        """The stretch of K over which the scales stay the same, or 0 for all of it."""
        return self.b.recipe.span

    @property
    def step(self) -> int | None:
        """The K of a tile, where the recipe fixes it. NVFP4 scales four blocks at a time."""
        return {0: None, 16: 64}.get(self.span, self.span)

    @property
    def out_shape(self) -> Shape:
        stack = (self.groups.count,) if self.groups and self.groups.is_stacked("out") else ()
        return *stack, self.m, self.n


def describe(call: Call[torch.Tensor], out: torch.Tensor | None = None) -> Gemm:
    check_devices(("mat_a", call.a), *call.tensors[1:], ("out", out))
    out_dtype = resolve_out_dtype(call, out)
    groups = read_groups(call) if call.grouped else None
    fp4 = call.a.dtype == call.b.dtype == FP4
    for name, operand in (("mat_a", call.a), ("mat_b", call.b)):
        if operand.dim() != 2 and not groups:
            raise ScaledMMError(f"{name} must be a matrix, but got shape {tuple(operand.shape)}")
        if not fp4:
            check_dtype(name, operand.dtype, (*FP8_DTYPES, f"{FP4} on both sides"))
    check_dtype("out_dtype" if out is None else "out", out_dtype, OUTPUT_DTYPES)
    k_dim_a, k_dim_b = _contraction_dims(call)
    m, n, k = _sizes(call.a, call.b, k_dim_a, k_dim_b)
    k *= 2 if fp4 else 1
    check_dimensions(*([groups.count] if groups else []), m, n, k)
    check_bias(call.bias, n, groups)
    _check_scalars(call, groups)

    sides = [Side("a", m, k, k_dim_a), Side("b", n, k, k_dim_b)]
    sides = list(map(groups.place, sides)) if groups else sides
    grid_a, grid_b = read_grids(sides, (call.scaling_a, call.scaling_b), fp4)
    a, b = Operand(call.a.dtype, k_dim_a, grid_a), Operand(call.b.dtype, k_dim_b, grid_b)
    return Gemm(m, n, k, a, b, out_dtype, call.fast_accum, groups)


def resolve_out_dtype(call: Call[torch.Tensor], out: torch.Tensor | None) -> torch.dtype:
    if out is None:
        return call.out_dtype or (torch.bfloat16 if call.grouped else call.a.dtype)
    if call.out_dtype not in (None, out.dtype):
        raise ScaledMMError(f"out must be {call.out_dtype}, as out_dtype says, but got {out.dtype}")
    return out.dtype


def _contraction_dims(call: Call[torch.Tensor]) -> tuple[int, int]:
    """Counted within each matrix, though a call counts a stack's first dimension too."""
    dims, ranks = tuple(call.contraction_dim), (call.a.dim(), call.b.dim())
    if not dims or (call.grouped and dims in ((1,), (ranks[0] - 1,), (-1,))):  # as torch_npu has it
        return 1, 0
    within = [dim if dim < 0 else dim - rank for dim, rank in zip(dims, ranks, strict=False)]
    if len(dims) != 2 or any(dim not in (-2, -1) for dim in within):
        raise ScaledMMError(
            f"contraction_dim must name one dimension of each matrix, but got {dims}"
        )
    return within[0] + 2, within[1] + 2


def _sizes(a: torch.Tensor, b: torch.Tensor, k_dim_a: int, k_dim_b: int) -> tuple[int, int, int]:
    m, n, k = a.shape[-1 - k_dim_a], b.shape[-1 - k_dim_b], a.shape[k_dim_a - 2]
    if not require_shape([k], [[b.shape[k_dim_b - 2]]]):
        raise ScaledMMError(
            f"mat_a and mat_b shapes cannot be multiplied: dimension {k_dim_a + a.dim() - 2} of "
            f"{tuple(a.shape)} must equal dimension {k_dim_b + b.dim() - 2} of {tuple(b.shape)}"
        )
    return m, n, k


def check_dimensions(*sizes: int) -> None:
    if any(isinstance(size, int) and size > MAX_DIMENSION for size in sizes):
        raise ScaledMMError(
            f"a matrix may be at most {MAX_DIMENSION} long or wide, but got {sizes}"
        )


def check_bias(bias: torch.Tensor | None, n: int, groups: Groups | None = None) -> None:
    if bias is None:
        return
    check_dtype("bias", bias.dtype, WIDE_DTYPES)
    per_group = [(groups.count, n), (groups.count, 1, n)] if groups else []
    if not (require_shape(bias.shape, per_group) or require_shape([bias.numel()], [[n]])):
        raise ScaledMMError(
            f"bias must have N = {n} elements{f' or shape {per_group[0]}' if groups else ''}, "
            f"but got shape {tuple(bias.shape)}"
        )


def _check_scalars(call: Call[torch.Tensor], groups: Groups | None) -> None:
    second_levels = [
        (f"scale_{side}[1]", scaling.tensors[1])
        for side, scaling in (("a", call.scaling_a), ("b", call.scaling_b))
        if len(scaling.tensors) == 2 and scaling.tensors[0].itemsize == 1
    ]
    for name, scalar in (("scale_result", call.scale_result), *second_levels):
        if scalar is None:
            continue
        check_dtype(name, scalar.dtype, (torch.float32,))
        per_group = groups and name != "scale_result" and holds(scalar.numel() == groups.count)
        if not (per_group or holds(scalar.numel() == 1)):
            raise ScaledMMError(
                f"{name} must have one element, but got shape {tuple(scalar.shape)}"
            )
