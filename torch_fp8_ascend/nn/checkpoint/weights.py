"""Reads one FP8 weight with its scales, under any publisher's names and shapes."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from torch_fp8_ascend.nn.checkpoint.declared import COMFY_SETTINGS, WEIGHT_SCALES, Declared
from torch_fp8_ascend.nn.checkpoint.files import FLOAT_CODES, CheckpointError, Entry
from torch_fp8_ascend.nn.scheme import FORMAT_KEY, Scheme, scale_shape
from torch_fp8_ascend.scaling.errors import one_of
from torch_fp8_ascend.scaling.sizes import cdiv

INPUT_SCALES = ("input_scale", "scale_input", "activation_scale")
ZERO_POINTS = ("weight_zero_point", "input_zero_point")
# The scales of attention's caches lie under its projections, and play no part in them.
CACHE_SCALES = ("k_scale", "v_scale", "output_scale")
COMPANIONS = (*WEIGHT_SCALES, *INPUT_SCALES, *ZERO_POINTS, FORMAT_KEY, COMFY_SETTINGS)
_LARGEST_CODES = {"F8_E4M3": 0x7E, "F8_E5M2": 0x7B}
_E8M0_CODES = ("F8_E8M0", "U8")


@dataclass(frozen=True)
class Fp8Weight:
    scheme: Scheme
    data: Entry
    scale: Entry | None
    input_scale: Entry | None

    def read_scale(self, data: torch.Tensor) -> torch.Tensor:
        rows, k = _as_matrix(self.data.shape)
        shape = scale_shape(self.scheme.recipe, rows, k)
        if self.scale is None:
            if data.numel() and _largest_code(data) >= _LARGEST_CODES[self.data.dtype]:
                warnings.warn(
                    f"{self.data.path} has no scales, so they are taken to be 1. But its weights "
                    f"reach FP8's largest value, as scaled ones do: are the scales missing?",
                    stacklevel=1,
                )
            return torch.ones(shape, device="cpu")
        scale = _read_scale(self.scale, may_be_zero=True)
        if self.scheme.recipe == "1x32":
            codes = scale.view(torch.uint8).flatten(1)
            padded = F.pad(codes, (0, 2 * shape[1] - codes.shape[1]), value=127)
            return padded.view(shape).view(torch.float8_e8m0fnu)
        return scale.float().reshape(-1, shape[1]).expand(shape).contiguous()

    def read_input_scale(self) -> torch.Tensor | None:
        if self.input_scale is None:
            return None
        return _read_scale(self.input_scale, may_be_zero=False).float().reshape(1, 1)


def describe_weight(
    entries: dict[str, Entry], stem: str, declared: Declared, needs_scale: bool
) -> Fp8Weight:
    """The layer whose keys begin with `stem`, checked from headers and the smallest tensors."""
    data = entries[stem + "weight"]
    scale, input_scale = (_one(entries, stem, names) for names in (WEIGHT_SCALES, INPUT_SCALES))
    if scale is None and needs_scale:
        raise CheckpointError(
            f"{data.name} is FP8, but its scale is missing: "
            f"there is no {one_of(stem + name for name in WEIGHT_SCALES)}"
        )
    for zero_point in filter(None, (entries.get(stem + name) for name in ZERO_POINTS)):
        if zero_point.read().float().any():
            raise CheckpointError(f"unknown quantisation scheme: {zero_point.name} is not zero")
    recipe = "tensorwise" if scale is None else _recipe(data, scale, declared.recipe)
    if recipe == "tensorwise" and declared.per_token:
        recipe = "rowwise"  # the same scale for each row, so that inputs get one for each token

    if input_scale is not None and (
        math.prod(input_scale.shape) != 1 or input_scale.dtype not in FLOAT_CODES
    ):
        raise CheckpointError(
            f"{input_scale.name} must be one float, "
            f"but is {input_scale.dtype} of shape {input_scale.shape}"
        )
    # ComfyUI's older files hold a scale_input of 1 where none was calibrated.
    if input_scale and input_scale.name.endswith("scale_input") and input_scale.read().float() == 1:
        input_scale = None
    activations = declared.activations or ("static" if input_scale else "dynamic")
    if activations != "static":
        input_scale = None
    elif input_scale is None:
        raise CheckpointError(f"activations are static, but {stem}input_scale is missing")
    return Fp8Weight(Scheme(recipe, activations), data, scale, input_scale)


def check_unscaled(entries: dict[str, Entry], stem: str) -> None:
    scale, weight = _one(entries, stem, WEIGHT_SCALES), entries[stem + "weight"]
    if scale is not None and (scale.read().float() != 1).any():
        raise CheckpointError(
            f"{weight.name} is {weight.dtype} and not FP8, so it is unclear whether "
            f"{scale.name} has been applied to it"
        )


def _one(entries: dict[str, Entry], stem: str, names: tuple[str, ...]) -> Entry | None:
    found = [entries[stem + name] for name in names if stem + name in entries]
    if len(found) > 1:
        raise CheckpointError(f"both {found[0].name} and {found[1].name} claim to be the scale")
    return found[0] if found else None


def _largest_code(data: torch.Tensor) -> int:
    """Of either sign, with no temporary of the weight's size."""
    return max(int(data.view(torch.int8).max()), int(data.view(torch.uint8).max()) - 0x80)


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def _recipe(data: Entry, scale: Entry, declared: str | None) -> str:
    rows, k = _as_matrix(data.shape)
    shapes: dict[str, list[tuple[int, ...]]] = {
        "tensorwise": [(), (1,), (1, 1)],
        "rowwise": [(rows, 1), (rows,)],
        **{recipe: [scale_shape(recipe, rows, k)] for recipe in ("128x128", "1x128")},
    }
    codes: tuple[str, ...] = (*FLOAT_CODES, "F8_E8M0")
    if declared == "1x32":  # only if declared, since swizzled scales can have the same shape
        shapes, codes = {"1x32": [(rows, cdiv(k, 32)), scale_shape("1x32", rows, k)]}, _E8M0_CODES
    elif declared:
        shapes = {declared: shapes[declared]}
    by_column: Any = [("rowwise", [(1, rows)])] * (
        "rowwise" in shapes
    )  # last: a grid can look so too
    for recipe, accepted in (*shapes.items(), *by_column):
        if scale.shape in accepted and scale.dtype in codes:
            return recipe
    raise CheckpointError(
        f"unknown quantisation scheme: {scale.name} is {scale.dtype} of shape {scale.shape}, but a "
        f"{data.shape} weight needs {'e8m0' if declared == '1x32' else 'float'} scales of shape "
        f"{one_of(f'{accepted[0]} for {recipe}' for recipe, accepted in shapes.items())}"
    )


def _read_scale(entry: Entry, may_be_zero: bool) -> torch.Tensor:
    scale = entry.read()
    if entry.dtype == "U8":
        scale = scale.view(torch.float8_e8m0fnu)
    wide = scale.float()
    wrong = ~wide.isfinite() | (wide < 0 if may_be_zero else wide <= 0)
    if wrong.any():
        raise CheckpointError(f"{entry.name} holds {wide[wrong][0]}, which cannot be a scale")
    return scale
