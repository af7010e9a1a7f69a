"""The table of scale layouts: each shape in which a recipe's scales may come."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from torch_fp8_ascend.scaling.recipes import Recipe, Shape, is_single
from torch_fp8_ascend.scaling.sizes import cdiv, holds, may_equal, round_up, same_shape

# Where the scale of row r and block c lies. "strided": at [r, c]. "pairs", as Ascend has it: at
# [r, c // 2, c % 2]. "swizzled", as NVIDIA has it: in tiles of 128 rows by 4 blocks.
Layout = Literal["strided", "pairs", "swizzled"]


@dataclass(frozen=True)
class Grid:
    """How a tensor of scales lies over an operand."""

    recipe: Recipe
    layout: Layout = "strided"
    transposed: bool = False  # the blocks along K come before the rows


@dataclass
class Side:
    """What decides the shapes that one operand's scales may have."""

    name: str  # "a" or "b"
    rows: int
    k: int
    k_dim: int
    labelled: bool = False  # the call is v2
    swizzled: bool = False  # as v2 says
    stack: Shape = ()  # (groups,) for a stack of matrices
    cut: str | None = None  # "rows" or "k", for one matrix that offsets divide into groups
    groups: int = 1


@dataclass
class Form:
    grid: Grid
    shape: Shape | None  # None is one element; a swizzled shape ends with the number of elements
    at_least: bool = False  # groups are padded one by one, so the size depends on the offsets
    any_rank: bool = False

    def fits(self, scale: torch.Tensor, surely: bool = True) -> bool:
        """With `surely` off, a size that depends on data is taken to be right."""
        if scale.dtype != self.grid.recipe.scale_dtype:
            return False
        if self.shape is None:
            return is_single(scale)
        shape = self.sizes_of(scale)
        if self.grid.layout == "swizzled":
            if not (scale.is_contiguous() and (self.any_rank or scale.dim() <= 2)):
                return False
            if self.at_least:
                return not holds(shape[0] < self.shape[0])
        return (same_shape if surely else may_equal)(shape, self.shape)

    def sizes_of(self, scale: torch.Tensor) -> Shape:
        if self.grid.layout != "swizzled" or self.shape is None:
            return scale.shape
        lead = len(self.shape) - 1
        return *scale.shape[:lead], math.prod(scale.shape[lead:])

    def __str__(self) -> str:
        if self.shape is None:
            return "one element"
        if self.grid.layout == "swizzled":
            return f"{self.shape}{' or more' * self.at_least} swizzled and contiguous"
        return str(self.shape)

    @property
    def meaning(self) -> str:
        if self.grid.layout == "swizzled":
            return "swizzled scales"
        order = "(blocks along K, rows)" if self.grid.transposed else "(rows, blocks along K)"
        return f"Ascend's pairs in the order {order}" if self.grid.layout == "pairs" else order


def forms(side: Side, recipe: Recipe, partner: Recipe) -> list[Form]:
    """The accepted shapes for one operand, beside another with the recipe `partner`."""
    if not recipe.span:
        return _tensor_or_row_forms(side)
    blocks = cdiv(side.k, recipe.span)
    k_first = side.name == "b"  # as the operand stands in the product
    if recipe is Recipe.BLOCK_1X128:
        return _strided(side, recipe, side.rows, [blocks], k_first and not side.labelled)
    if recipe is Recipe.BLOCK_128X128:
        # CUDA pads K's blocks to a multiple of 4, and its v2 transposes A's scales.
        k_first = k_first or (side.labelled and partner is not recipe)
        return _strided(side, recipe, cdiv(side.rows, 128), [blocks, round_up(blocks, 4)], k_first)
    found = []
    if recipe is Recipe.BLOCK_1X32:
        found += _strided(side, recipe, side.rows, [cdiv(side.k, 64)], k_first, "pairs")
        if side.stack and holds(side.groups == 1):  # torch_npu lets a lone group go without its 1
            found += forms(replace(side, stack=()), recipe, partner)[:1]
    if side.labelled and not side.swizzled:
        return found + _strided(side, recipe, side.rows, [blocks], k_first=False)
    size = round_up(side.rows, 128) * round_up(blocks, 4)
    grid = Grid(recipe, "swizzled")
    return [*found, Form(grid, (*side.stack, size), bool(side.cut), any_rank=side.swizzled)]


def _tensor_or_row_forms(side: Side) -> list[Form]:
    rows, stack = side.rows, side.stack
    if side.cut == "k":
        shapes: list[Shape] = [(side.groups * rows,)]
    else:
        along_product = (rows, 1) if side.name == "a" else (1, rows)
        along_operand = (rows, 1) if side.k_dim == 1 else (1, rows)
        shapes = [(*stack, *shape) for shape in (along_product, along_operand, (rows,))]
    per_row = [Form(Grid(Recipe.ROWWISE), shape) for shape in shapes]
    return [Form(Grid(Recipe.TENSORWISE), None), *per_row]


def _strided(
    side: Side,
    recipe: Recipe,
    rows: int,
    counts: list[int],
    k_first: bool,
    layout: Layout = "strided",
) -> list[Form]:
    orders = [k_first]
    if side.k_dim != (side.name == "a") and k_first != (side.k_dim == 0):
        orders.append(not k_first)  # a transposed operand may bring its scales transposed too
    pair = (2,) if layout == "pairs" else ()
    return [
        Form(
            Grid(recipe, layout, transposed),
            (*side.stack, *((count, rows) if transposed else (rows, count)), *pair),
        )
        for transposed in orders
        for count in counts
    ]


def is_k_major(grid: Grid, k_stride: int) -> bool:
    """Whether a row's scales are consecutive, given the stride of the dimension along K."""
    return grid.layout != "swizzled" and holds(k_stride == 1 + (grid.layout == "pairs"))


def row_strides(strides: Sequence[Any], grid: Grid) -> Sequence[Any]:
    """Those that lead from one row of scales to another, where rows come first."""
    return (
        strides[: -2 if grid.layout == "pairs" else -1]
        if grid.layout != "swizzled"
        else strides[:0]
    )
