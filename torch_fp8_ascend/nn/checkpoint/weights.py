"""Reads one stored FP8 matrix with its scales, under any publisher's names and shapes."""

import math
import warnings
from collections.abc import Container, Mapping
from dataclasses import dataclass

import torch

from torch_fp8_ascend.nn.checkpoint.declared import COMFY_SETTINGS, WEIGHT_SCALES
from torch_fp8_ascend.nn.checkpoint.files import FLOAT_CODES, FP8_CODES, CheckpointError, Entry
from torch_fp8_ascend.nn.checkpoint.publishers import Declared
from torch_fp8_ascend.nn.scheme import FORMAT_KEY, Scheme
from torch_fp8_ascend.reference.quantize import dequantize
from torch_fp8_ascend.scaling.errors import one_of
from torch_fp8_ascend.scaling.quantization import in_pairs, scale_shape
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import cdiv

INPUT_SCALES = ("input_scale", "scale_input", "activation_scale", "qscale_act")
ZERO_POINTS = ("weight_zero_point", "input_zero_point", "weight_offset")
_NOTES = (FORMAT_KEY, COMFY_SETTINGS, "input_scale_ub")
COMPANIONS = (*WEIGHT_SCALES, *INPUT_SCALES, *ZERO_POINTS, *_NOTES)
# The scales of attention's caches lie under its projections, and play no part in them.
CACHE_SCALES = (
    *("q_scale", "k_scale", "v_scale", "output_scale"),
    *("kv_cache_scale", "kv_cache_offset"),
)
# A stack of experts is not called "weight", and its companions add these to its name.
_ENDINGS = {
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    "_weight_scale": "scale_weight",
    "_input_scale": "input_scale",
    "_activation_scale": "activation_scale",
}
_LARGEST_CODES = {"F8_E4M3": 0x7E, "F8_E5M2": 0x7B}
_E8M0_CODES = ("F8_E8M0", "U8")
# The tensors that describe a weight, by their names in COMPANIONS.
Companions = dict[str, Entry]


@dataclass(frozen=True, eq=False)
class Fp8Weight:
    scheme: Scheme
    data: Entry
    scale: Entry | None
    input_scale: Entry | None
    block_rows: int = 1

    def read(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The matrix and its scale, as `quantize` gives them."""
        data = self.data.read().reshape(_as_matrix(self.data.shape))
        shape = scale_shape(data.shape, Recipe(self.scheme.recipe))
        if self.scale is None:
            if data.numel() and _largest_code(data) >= _LARGEST_CODES[self.data.dtype]:
                warnings.warn(
                    f"{self.data.path} has no scales, so they are taken to be 1. But its weights "
                    f"reach FP8's largest value, as scaled ones do: are the scales missing?",
                    stacklevel=1,
                )
            return data, torch.ones(shape, dtype=torch.float32, device="cpu")
        scale = _read_scale(self.scale, may_be_zero=True)
        is_mx = self.scheme.recipe == "1x32"
        scale = scale.view(torch.uint8).flatten(1) if is_mx else scale.float().reshape(-1, shape[1])
        scale = scale.repeat_interleave(self.block_rows, 0)[: shape[0]]
        return data, in_pairs(scale) if is_mx else scale.expand(shape).contiguous()

    def read_input_scale(self) -> torch.Tensor | None:
        if self.input_scale is None:
            return None
        return _read_scale(self.input_scale, may_be_zero=False).float().reshape(1, 1)

    def expanded(self, dtype: torch.dtype) -> torch.Tensor:
        values = dequantize(*self.read(), Recipe(self.scheme.recipe))
        return values.to(dtype).reshape(self.data.shape)


def _keys_beside(key: str) -> dict[str, str]:
    last = key.rpartition(".")[2]
    stem = key.removesuffix(last)
    if last == "weight":
        return {name: stem + name for name in COMPANIONS}
    record = {FORMAT_KEY: stem + FORMAT_KEY} if last in ("w13", "w2") else {}
    return {name: key + ending for ending, name in _ENDINGS.items()} | record


def companion_keys(entries: Container[str], key: str) -> dict[str, str]:
    """The keys of the tensors that describe the one under `key`."""
    return {name: other for name, other in _keys_beside(key).items() if other in entries}


def keyed_beside(key: str, companions: Companions) -> dict[str, Entry]:
    """The companions of a weight that now has this key."""
    keys = _keys_beside(key)
    return {keys.get(name, entry.name): entry for name, entry in companions.items()}


def companions_of(entries: Mapping[str, Entry], key: str) -> Companions:
    return {name: entries[other] for name, other in companion_keys(entries, key).items()}


def describe_matrices(
    data: Entry,
    companions: Companions,
    declared: Declared,
    needs_scale: bool = True,
    transposed: bool = False,
) -> list[Fp8Weight]:
    """A matrix, or each one of a stack. If it is `transposed`, so are its scales."""
    parts = [(data, companions)]
    if len(data.shape) == 3:
        count = data.shape[0]
        each = {name: x for name, x in companions.items() if x.shape[:1] == (count,)}
        each.pop(FORMAT_KEY, None)
        parts = [
            (data.part(i), companions | {name: x.part(i) for name, x in each.items()})
            for i in range(count)
        ]
    if transposed:
        parts = [
            (x.transposed(), {name: y.transposed() for name, y in c.items()}) for x, c in parts
        ]
    return [describe_weight(*part, declared, needs_scale) for part in parts]


def describe_weight(
    data: Entry, companions: Companions, declared: Declared, needs_scale: bool
) -> Fp8Weight:
    """Checked from headers and the smallest tensors."""
    stem = data.name.removesuffix("weight") if data.name.endswith("weight") else f"{data.name}_"
    scale, input_scale = (_one(companions, names) for names in (WEIGHT_SCALES, INPUT_SCALES))
    if scale is None and needs_scale:
        raise CheckpointError(
            f"{data.name} is FP8, but its scale is missing: "
            f"there is no {one_of(stem + name for name in WEIGHT_SCALES[:3])}"
        )
    for zero_point in filter(None, map(companions.get, ZERO_POINTS)):
        if zero_point.read().float().any():
            raise CheckpointError(f"unknown quantisation scheme: {zero_point.name} is not zero")
    recipe = declared.recipe_for("tensorwise" if scale is None else _recipe(data, scale, declared))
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
    return Fp8Weight(Scheme(recipe, activations), data, scale, input_scale, declared.block_rows)


def check_wide(weight: Entry, companions: Companions) -> None:
    """For a tensor that is to become floats, and is not FP8."""
    if weight.dtype not in FLOAT_CODES:
        raise CheckpointError(
            f"unknown quantisation scheme: {weight.name} must be {one_of(FLOAT_CODES)}, "
            f"but is {weight.dtype}"
        )
    scale = _one(companions, WEIGHT_SCALES)
    if scale is not None and (scale.read().float() != 1).any():
        raise CheckpointError(
            f"{weight.name} is {weight.dtype} and not FP8, so it is unclear whether "
            f"{scale.name} has been applied to it"
        )


def is_fp8_weight(entry: Entry) -> bool:
    """The scales of 4-bit formats are FP8 too."""
    return (
        entry.dtype in FP8_CODES
        and len(entry.shape) > 1
        and "scale" not in entry.name.rpartition(".")[2]
    )


def _one(companions: Companions, names: tuple[str, ...]) -> Entry | None:
    found = [companions[name] for name in names if name in companions]
    if len(found) > 1:
        raise CheckpointError(f"both {found[0].name} and {found[1].name} claim to be the scale")
    return found[0] if found else None


def _largest_code(data: torch.Tensor) -> int:
    """Of either sign, with no temporary of the weight's size."""
    return max(int(data.view(torch.int8).max()), int(data.view(torch.uint8).max()) - 0x80)


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:1]), math.prod(shape[1:])


def _recipe(data: Entry, scale: Entry, declared: Declared) -> str:
    n, k = _as_matrix(data.shape)
    rows, blocks = cdiv(n, declared.block_rows), (cdiv(n, 128), cdiv(k, 128))
    floats = (*FLOAT_CODES, "F8_E8M0")
    # A recipe with a form of its scale. The first that fits is taken, so rare forms go last.
    forms: list[tuple[str, tuple[int, ...], tuple[str, ...]]] = [
        *(("tensorwise", shape, floats) for shape in [(), (1,), (1, 1)]),
        *(("rowwise", shape, floats) for shape in [(n, 1), (n,)]),
        ("128x128", blocks, (*floats, "U8")),
        ("1x128", (rows, cdiv(k, 128)), floats),
        ("rowwise", (1, n), floats),
        ("128x128", (blocks[0], 1, blocks[1], 1), floats),
    ]
    if declared.recipe == "1x32":  # only if declared, since swizzled scales can have the same shape
        forms = [("1x32", x, _E8M0_CODES) for x in [(rows, cdiv(k, 32)), (rows, cdiv(k, 64), 2)]]
    forms = [form for form in forms if declared.recipe in (None, form[0])]
    for recipe, shape, codes in forms:
        if scale.shape == shape and scale.dtype in codes:
            return recipe
    usual = {recipe: shape for recipe, shape, _ in reversed(forms)}
    raise CheckpointError(
        f"unknown quantisation scheme: {scale.name} is {scale.dtype} of shape {scale.shape}, but a "
        f"{data.shape} weight needs {'e8m0' if declared.recipe == '1x32' else 'float'} scales of "
        f"shape {one_of(f'{shape} for {recipe}' for recipe, shape in usual.items())}"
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
