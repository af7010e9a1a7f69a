"""Puts a layer's FP8 weight together from stored ones: joined, split, stacked or sharded.

No value is quantised again. Where rows with different scales meet, each row gets its own copy.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from torch_fp8_ascend.nn.checkpoint.files import CheckpointError
from torch_fp8_ascend.nn.checkpoint.weights import Fp8Weight
from torch_fp8_ascend.nn.scheme import Scheme
from torch_fp8_ascend.scaling import quantization
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv

Pair = tuple[torch.Tensor, torch.Tensor]
_DTYPES = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_BY_ROW = {"tensorwise": "rowwise", "128x128": "1x128"}


@dataclass(frozen=True, eq=False)
class Matrix:
    """Stored weights, one below the other. `rows` picks from those, or is None for all."""

    weights: Sequence[Fp8Weight]
    rows: torch.Tensor | None = None

    @property
    def height(self) -> int:
        return sum(x.data.shape[0] for x in self.weights) if self.rows is None else len(self.rows)

    def keeps_blocks(self) -> bool:
        """Whether each 128 rows come from one stored block of 128."""
        heights = [weight.data.shape[0] for weight in self.weights]
        if self.rows is None:
            return not any(height % 128 for height in heights[:-1])
        starts = itertools.accumulate((cdiv(height, 128) for height in heights), initial=0)
        blocks = [start + _range(height) // 128 for start, height in zip(starts, heights)]  # noqa: B905
        return _is_constant_by(128, torch.cat(blocks)[self.rows])

    def read(self, recipe: str) -> Pair:
        """The weight's bytes, and its scales. Those of MX are bytes too."""
        datas, scales = [], []
        for weight in self.weights:
            data, scale = weight.read()
            scale = scale.view(torch.uint8) if recipe == "1x32" else scale
            repeats = {"tensorwise": len(data), "128x128": 128}.get(weight.scheme.recipe, 1)
            datas.append(data.view(torch.uint8))
            scales.append(scale.repeat_interleave(repeats, 0)[: len(data)])
        data, scale = (
            parts[0] if len(parts) == 1 else torch.cat(parts) for parts in (datas, scales)
        )
        if self.rows is not None:
            data, scale = data[self.rows], scale[self.rows]
        step = {"tensorwise": max(len(data), 1), "128x128": 128}.get(recipe, 1)
        return data, scale[::step]


@dataclass(frozen=True, eq=False)
class Assembly:
    """The (N, K) weight of a linear layer, or an (E, N, K) stack."""

    matrices: Sequence[Matrix]
    is_stack: bool
    columns: torch.Tensor | None = None

    @classmethod
    def of(cls, weights: Sequence[Fp8Weight], is_stack: bool) -> "Assembly":
        return cls([Matrix([weight]) for weight in weights], is_stack)

    @property
    def weights(self) -> Iterator[Fp8Weight]:
        return (weight for matrix in self.matrices for weight in matrix.weights)

    @property
    def shape(self) -> tuple[int, ...]:
        k = next(self.weights).data.shape[1] if self.columns is None else len(self.columns)
        return *[len(self.matrices)] * self.is_stack, self.matrices[0].height, k

    def shard(self, dim: int, index: torch.Tensor) -> "Assembly":
        """Keeps these experts, rows or columns. `dim` counts from the end."""
        if dim == -3:
            return replace(self, matrices=[self.matrices[i] for i in index.tolist()])
        if dim == -2:
            rows = (index if x.rows is None else x.rows[index] for x in self.matrices)
            return replace(self, matrices=[*map(Matrix, (x.weights for x in self.matrices), rows)])
        weight = next(self.weights)
        span = Recipe(weight.scheme.recipe).span
        if span and not _is_constant_by(span, index // span):
            raise CheckpointError(
                f"{weight.data.name} has a scale for every {span} of its {self.shape[-1]} columns, "
                f"so a rank cannot take {len(index)} of them from column {int(index[0])}: "
                f"use fewer ranks, or leave the layer out of tp_plan"
            )
        return replace(self, columns=index)

    def read(self, recipe: str, device: torch.device) -> Pair:
        """The host holds one matrix at a time. Only bytes are copied, as a 910B requires."""
        dtype, kind = _DTYPES[next(self.weights).data.dtype], Recipe(recipe)
        if not self.is_stack:
            data, scale = (x.contiguous().to(device) for x in self._read(self.matrices[0], kind))
            return data.view(dtype), scale.view(kind.scale_dtype)
        data, scales = torch.empty(self.shape, dtype=torch.uint8, device=device), []
        for target, matrix in zip(data, self.matrices, strict=True):
            codes, scale = self._read(matrix, kind)
            target.copy_(codes.contiguous())
            scales.append(scale.clone())  # a view would keep a scale for every row alive
        scale = scales[0] if recipe == "tensorwise" else torch.stack(scales)
        scale = scale.view(quantization.scale_shape(self.shape, kind))
        return data.view(dtype), scale.to(device).view(kind.scale_dtype)

    def read_input_scale(self) -> torch.Tensor | None:
        """The largest, which covers the inputs of every part."""
        scales = [x for weight in self.weights if (x := weight.read_input_scale()) is not None]
        return torch.stack(scales).amax(0) if scales else None

    def expanded(self, dtype: torch.dtype) -> torch.Tensor:
        out = torch.empty(len(self.matrices), *self.shape[-2:], dtype=dtype, device="cpu")
        for target, matrix in zip(out, self.matrices, strict=True):
            wide = torch.cat([weight.expanded(dtype) for weight in matrix.weights])
            target.copy_(wide if matrix.rows is None else wide[matrix.rows])
        return out.view(self.shape)

    def _read(self, matrix: Matrix, recipe: Recipe) -> Pair:
        data, scale = matrix.read(recipe.value)
        if self.columns is None:
            return data, scale
        if recipe.span:
            scale = scale.flatten(1)[:, self.columns[:: recipe.span] // recipe.span]
        if recipe is Recipe.BLOCK_1X32:
            scale = quantization.in_pairs(scale).view(torch.uint8)
        return data[:, self.columns], scale


def common_scheme(*assemblies: Assembly) -> Scheme | None:
    """One that holds the values of all these exactly, if there is one."""
    weights = [weight for assembly in assemblies for weight in assembly.weights]
    recipes = {weight.scheme.recipe for weight in weights}
    by_row = {_BY_ROW.get(recipe, recipe) for recipe in recipes}
    others = {(weight.scheme.activations, weight.data.dtype) for weight in weights}
    if len(by_row) > 1 or len(others) > 1:
        return None
    if recipes == {"tensorwise"}:
        is_kept = all(len({id(x.scale) for x in one.weights}) == 1 for one in assemblies)
    else:
        matrices = (matrix for assembly in assemblies for matrix in assembly.matrices)
        is_kept = recipes == {"128x128"} and all(matrix.keeps_blocks() for matrix in matrices)
    return Scheme((recipes if is_kept else by_row).pop(), weights[0].scheme.activations)


def trace_rows(
    shapes: dict[str, tuple[int, ...]],
    rearrange: Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]],
    describe: Callable[[], list[Fp8Weight]],
) -> dict[str, Assembly] | None:
    """What `rearrange` makes of matrices and stacks of these shapes. None unless it moves rows.

    It is run on stand-ins of two columns, which hold each row's number and its complement.
    `describe` gives every matrix, in order, once the shapes have proved to be read the right way.
    """
    counts = [math.prod(shape[:-1]) for shape in shapes.values()]
    numbers = _range(sum(counts))
    probes = zip(shapes.items(), torch.stack([numbers, ~numbers], 1).split(counts), strict=True)
    try:
        results = rearrange({name: x.view(*shape[:-1], 2) for (name, shape), x in probes})
    except (AttributeError, RuntimeError, ValueError):  # it needs the real columns
        return None
    if not all(map(_holds_whole_rows, results.values())):
        return None
    weights = describe()
    heights = torch.tensor([weight.data.shape[0] for weight in weights], device="cpu")
    ends = heights.cumsum(0)

    def matrix(rows: torch.Tensor) -> Matrix:
        owners = torch.bucketize(rows, ends, right=True)
        used, position = owners.unique(return_inverse=True)
        starts = heights[used].cumsum(0) - heights[used]
        local = rows - (ends - heights)[owners] + starts[position]
        is_whole = torch.equal(local, _range(int(heights[used].sum())))
        return Matrix([weights[i] for i in used.tolist()], None if is_whole else local)

    return {
        name: Assembly(
            [*map(matrix, x[..., 0].reshape(-1, x.shape[-2]).contiguous())], x.dim() == 3
        )
        for name, x in results.items()
    }


def _holds_whole_rows(probe: torch.Tensor) -> bool:
    if probe.dim() not in (2, 3) or probe.shape[-1] != 2 or probe.dtype != torch.int64:
        return False
    return bool((probe[..., 0] >= 0).all()) and torch.equal(probe[..., 0], ~probe[..., 1])


def _range(length: int) -> torch.Tensor:
    return torch.arange(length, device="cpu")


def _is_constant_by(span: int, values: torch.Tensor) -> bool:
    return torch.equal(values[::span].repeat_interleave(span)[: len(values)], values)
