"""What `linear` and `fused_experts` accept."""

from dataclasses import dataclass

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend.scaling.describe import check_dimensions
from torch_fp8_ascend.scaling.errors import (
    ScaledMMError,
    check_choice,
    check_devices,
    check_dtype,
)
from torch_fp8_ascend.scaling.formats import FP8_DTYPES, WIDE_DTYPES
from torch_fp8_ascend.scaling.quantization import RECIPES, read_grid, recipe_name, scale_shape
from torch_fp8_ascend.scaling.recipes import Recipe, is_single

ACTIVATIONS = ("dynamic", "static", "weight_only")
ACTIVATION_FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu")


@dataclass(frozen=True)
class Mixture:
    """A mixture-of-experts MLP, and the tokens that it is given."""

    tokens: int
    top_k: int
    experts: int
    hidden: int
    intermediate: int
    dtype: torch.dtype  # of x and of the result
    weights: torch.dtype
    recipe: Recipe
    act_fn: str
    activations: str

    @property
    def pairs(self) -> int:
        """Of a token and one of its experts."""
        return self.tokens * self.top_k

    @property
    def is_empty(self) -> bool:
        return 0 in (self.pairs, self.experts, self.hidden, self.intermediate)

    @property
    def input_recipe(self) -> Recipe:
        """One scale for all tokens would let one expert's outliers round another's input."""
        by_rows = self.recipe is Recipe.TENSORWISE
        return Recipe.ROWWISE if by_rows else Recipe(input_recipe(self.recipe.value))


def input_recipe(weight_recipe: str) -> str:
    return "1x128" if weight_recipe == "128x128" else weight_recipe


def read_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    recipe: str | ScalingType | None,
    activations: str,
    input_scale: torch.Tensor | None,
) -> str:
    """The recipe's name. The ops that `linear` calls check the rest."""
    check_dtype("x", x.dtype, WIDE_DTYPES)
    check_dtype("weight", weight.dtype, FP8_DTYPES)
    if weight.dim() != 2:
        raise ScaledMMError(f"weight must have shape (N, K), but got {tuple(weight.shape)}")
    if x.dim() == 0 or x.shape[-1] != weight.shape[1]:
        raise ScaledMMError(f"x must have shape (..., {weight.shape[1]}), but got {tuple(x.shape)}")
    _check_input_scale("input_scale", input_scale, activations)
    if recipe is None:
        return read_grid("weight_scale", weight.shape, weight_scale).recipe.value
    _check_scale("weight_scale", weight, weight_scale, recipe_name(recipe))
    return recipe_name(recipe)


def read_mixture(
    x: torch.Tensor,
    w13: torch.Tensor,
    w13_scale: torch.Tensor,
    w2: torch.Tensor,
    w2_scale: torch.Tensor,
    topk_weights: torch.Tensor,
    topk_ids: torch.Tensor,
    recipe: str,
    act_fn: str,
    activations: str,
    w13_input_scale: torch.Tensor | None,
    w2_input_scale: torch.Tensor | None,
) -> Mixture:
    weights = ("w13", w13), ("w13_scale", w13_scale), ("w2", w2), ("w2_scale", w2_scale)
    input_scales = ("w13_input_scale", w13_input_scale), ("w2_input_scale", w2_input_scale)
    routing = ("topk_weights", topk_weights), ("topk_ids", topk_ids)
    check_devices(("x", x), *weights, *input_scales, *routing)
    check_choice("act_fn", act_fn, ACTIVATION_FUNCTIONS)
    check_dtype("x", x.dtype, WIDE_DTYPES)
    check_dtype("w13", w13.dtype, FP8_DTYPES)
    check_dtype("w2", w2.dtype, [w13.dtype])
    check_dtype("topk_weights", topk_weights.dtype, WIDE_DTYPES)
    check_dtype("topk_ids", topk_ids.dtype, (torch.int32, torch.int64))
    if w2.dim() != 3 or w13.shape != (w2.shape[0], 2 * w2.shape[2], w2.shape[1]):
        raise ScaledMMError(
            "w13 must have shape (E, 2I, H) and w2 must have shape (E, H, I), "
            f"but got {tuple(w13.shape)} and {tuple(w2.shape)}"
        )
    experts, hidden, intermediate = w2.shape
    if x.dim() != 2 or x.shape[1] != hidden:
        raise ScaledMMError(f"x must have shape (T, {hidden}), but got {tuple(x.shape)}")
    for name, tensor in routing:
        if tensor.dim() != 2 or tensor.shape != (x.shape[0], topk_weights.shape[1]):
            raise ScaledMMError(
                f"topk_weights and topk_ids must both have shape ({x.shape[0]}, top_k), "
                f"but {name} has shape {tuple(tensor.shape)}"
            )
    _check_scale("w13_scale", w13, w13_scale, recipe)
    _check_scale("w2_scale", w2, w2_scale, recipe)
    for name, scale in input_scales:
        _check_input_scale(name, scale, activations)
    tokens, top_k = topk_ids.shape
    check_dimensions(tokens * top_k, hidden, 2 * intermediate)
    sizes = tokens, top_k, experts, hidden, intermediate
    return Mixture(*sizes, x.dtype, w13.dtype, Recipe(recipe), act_fn, activations)


def _check_scale(name: str, weight: torch.Tensor, scale: torch.Tensor, recipe: str) -> None:
    check_choice("recipe", recipe, RECIPES)
    shape, dtype = scale_shape(weight.shape, Recipe(recipe)), Recipe(recipe).scale_dtype
    fits = is_single(scale) if recipe == "tensorwise" else scale.shape == shape
    if not fits or scale.dtype != dtype:
        raise ScaledMMError(
            f"{name} must be {dtype} of shape {shape} for {recipe} scales of a weight of shape "
            f"{tuple(weight.shape)}, but got {scale.dtype} of shape {tuple(scale.shape)}"
        )


def _check_input_scale(name: str, scale: torch.Tensor | None, activations: str) -> None:
    check_choice("activations", activations, ACTIVATIONS)
    if (scale is None) == (activations == "static"):
        needed = "given" if scale is None else "None"
        raise ScaledMMError(f"{name} must be {needed} when activations is {activations!r}")
    if scale is not None and (scale.dtype != torch.float32 or not is_single(scale)):
        raise ScaledMMError(
            f"{name} must be one float32, but got {scale.dtype} of shape {tuple(scale.shape)}"
        )
