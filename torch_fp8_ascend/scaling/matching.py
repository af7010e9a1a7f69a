"""Finds the recipe of a call's two scales in the table of layouts, or says why none fits."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from torch_fp8_ascend.scaling.call import Scaling
from torch_fp8_ascend.scaling.errors import ScaledMMError, one_of
from torch_fp8_ascend.scaling.formats import E8M0
from torch_fp8_ascend.scaling.layouts import Form, Grid, Side, forms
from torch_fp8_ascend.scaling.recipes import BY_LABEL, Recipe
from torch_fp8_ascend.scaling.sizes import holds, require_shape

Pairing = tuple[Recipe, Recipe]
Row = tuple[list[Form], list[Form]]

_ROWS = Recipe.ROWWISE, Recipe.ROWWISE  # either side may be tensorwise
_MX = Recipe.BLOCK_1X32, Recipe.BLOCK_1X32
_DEEPSEEK = Recipe.BLOCK_1X128, Recipe.BLOCK_128X128
# Where several fit one call, as when K <= 128, they give every element the same scale.
_FP8_PAIRINGS = (
    _ROWS,
    _DEEPSEEK,
    (Recipe.BLOCK_128X128, Recipe.BLOCK_1X128),
    (Recipe.BLOCK_1X128, Recipe.BLOCK_1X128),
    (Recipe.BLOCK_128X128, Recipe.BLOCK_128X128),
    _MX,
)
_FP4_PAIRINGS = (_MX, (Recipe.BLOCK_1X16, Recipe.BLOCK_1X16))


def read_grids(
    sides: Sequence[Side], scalings: Sequence[Scaling[torch.Tensor]], fp4: bool
) -> list[Grid]:
    """Each argument holds A's, then B's."""
    labels = [_read_label(side.name, x) for side, x in zip(sides, scalings, strict=True)]
    scales = [scaling.tensors[0] for scaling in scalings]
    a, b = (
        replace(side, labelled=scaling.labels is not None, swizzled=any(scaling.swizzles[:1]))
        for side, scaling in zip(sides, scalings, strict=True)
    )
    every = _FP4_PAIRINGS if fp4 else _FP8_PAIRINGS
    pairings = _as_labelled(every, labels, scales) if a.labelled else every
    for surely in (True, False):
        for pairing in pairings:
            fitting = [
                [form for form in offered if form.fits(scale, surely)]
                for offered, scale in zip(_row(a, b, pairing), scales, strict=True)
            ]
            if all(fitting):
                return _checked(a, fp4, list(map(_only_meaning, "ab", fitting, scales)))
    raise ScaledMMError(_no_fit(a, b, pairings, every, scales))


def _read_label(side: str, scaling: Scaling[torch.Tensor]) -> Recipe | None:
    """The recipe that a v2 call names for one operand. v1 names none."""
    labels = scaling.labels
    if labels is None:
        return None
    if not labels or len(labels) != len(scaling.tensors):
        raise ScaledMMError(
            f"scale_{side} and recipe_{side} must have the same length, 1 or more, "
            f"but got {len(scaling.tensors)} and {len(labels)}"
        )
    if any(label not in BY_LABEL for label in labels):
        raise ScaledMMError(
            f"recipe_{side} must hold ScalingType values, 0 to 5, but got {list(labels)}"
        )
    if any(swizzle not in (0, 1) for swizzle in scaling.swizzles):
        raise ScaledMMError(
            f"swizzle_{side} must hold SwizzleType values, 0 or 1, but got {list(scaling.swizzles)}"
        )
    recipes = [BY_LABEL[label] for label in labels]
    if len(recipes) > 1 and recipes != [Recipe.BLOCK_1X16, Recipe.TENSORWISE]:
        raise ScaledMMError(
            f"scale_{side} must be one tensor, or two for NVFP4 (1x16, then tensorwise), "
            f"but got {', '.join(recipe.value for recipe in recipes)}"
        )
    return recipes[0]


def _checked(side: Side, fp4: bool, grids: list[Grid]) -> list[Grid]:
    swizzled = sum(grid.layout == "swizzled" for grid in grids)
    if side.cut == "k" and fp4 and swizzled < 2:
        raise ScaledMMError("grouped along K, FP4 operands need swizzled scales, as CUDA's do")
    if side.cut == "k" and swizzled == 1:
        raise ScaledMMError(
            "grouped along K, both scales must be swizzled or neither: "
            "swizzled blocks start afresh with each group, and others do not"
        )
    return grids


def _row(a: Side, b: Side, pairing: Pairing) -> Row:
    return forms(a, *pairing), forms(b, *pairing[::-1])


def _as_labelled(
    every: Sequence[Pairing], labels: Sequence[Recipe | None], scales: Sequence[torch.Tensor]
) -> Sequence[Pairing]:
    """torch_npu goes by shapes, so its users' labels can be loose in these three ways."""
    named = tuple(Recipe.ROWWISE if label is Recipe.TENSORWISE else label for label in labels)
    if all(scale.dtype == E8M0 and scale.dim() >= 3 for scale in scales):
        return [_MX]
    found = [pairing for pairing in every if pairing == named]
    if not found:
        given = " by ".join(label.value for label in labels if label)
        raise ScaledMMError(
            f"recipe_a and recipe_b must be {one_of(map(_name, every))} for these operands, "
            f"but got {given}"
        )
    return [*found, _DEEPSEEK] if named == (Recipe.BLOCK_1X128,) * 2 else found


def _only_meaning(side: str, fitting: Sequence[Form], scale: torch.Tensor) -> Grid:
    first = fitting[0]
    # A lone group's one pair for each row is also its plain layout, so those two never conflict.
    rivals = (x for x in fitting if x.grid.layout in (first.grid.layout, "swizzled"))
    rival = next((form for form in rivals if form.grid != first.grid), None)
    is_one_block = holds(scale.numel() <= 1 + (first.grid.layout == "pairs"))
    if rival and first.grid.recipe.span and not is_one_block:
        raise ScaledMMError(
            f"scale_{side} of shape {tuple(scale.shape)} is ambiguous: "
            f"it could mean {first.meaning}, or {rival.meaning}. "
            + (
                "Pass swizzled scales flat, and others with no swizzle."
                if rival.grid.layout == "swizzled"
                else "Transpose the operand itself, and leave contraction_dim out."
            )
        )
    if first.shape is not None and not first.at_least:
        require_shape(first.sizes_of(scale), [first.shape])
    return first.grid


def _name(pairing: Pairing) -> str:
    if pairing == _ROWS:
        return "tensorwise/rowwise"
    return " by ".join(recipe.value for recipe in pairing)


def _no_fit(
    a: Side,
    b: Side,
    tried: Sequence[Pairing],
    every: Sequence[Pairing],
    scales: Sequence[torch.Tensor],
) -> str:
    rows = [_row(a, b, pairing) for pairing in tried]
    unfit = [
        f"scale_{name}"
        for index, (name, scale) in enumerate(zip("ab", scales, strict=True))
        if not any(form.fits(scale) for row in rows for form in row[index])
    ]
    subject = f"{unfit[0]} fits" if len(unfit) == 1 else "scale_a and scale_b fit"
    what = f"no layout of {_name(tried[0])}" if a.labelled else "no recipe"
    given = " by ".join(f"{scale.dtype} {tuple(scale.shape)}" for scale in scales)
    lines = [f"{subject} {what}: got {given}. M = {a.rows}, N = {b.rows}, K = {a.k} would take"]
    for pairing in every:
        shapes = "; scale_b ".join(map(one_of, _row(a, b, pairing)))
        lines.append(f"  {_name(pairing)}, in {pairing[0].scale_dtype}: scale_a {shapes}")
    return "\n".join(lines)
