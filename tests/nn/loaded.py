"""Checks of a transformers model with FP8 layers against a wide one of the same values."""

import numpy as np
import torch

import torch_fp8_ascend as fp8
from tests.nn import expected
from torch_fp8_ascend.testing.formats import values

TOKENS = torch.tensor([[3, 14, 15, 9, 26]])


def fp8_modules(model):
    kinds = fp8.nn.Linear | fp8.nn.Experts
    return {name: module for name, module in model.named_modules() if isinstance(module, kinds)}


def schemes(model):
    return {(module.recipe, module.activations) for module in fp8_modules(model).values()}


def _multiplied_out(weight, scale, recipe):
    if weight.dim() == 2:
        return values(weight) * expected.per_element(scale, recipe, weight.shape)
    scales = [scale] * len(weight) if recipe == "tensorwise" else scale
    return np.stack([_multiplied_out(*x, recipe) for x in zip(weight, scales, strict=True)])


def weights_of(model):
    """In float64, under the names that a wide model has for them."""
    weights = {name: values(x) for name, x in model.named_parameters(remove_duplicate=False)}
    for name, module in fp8_modules(model).items():
        stacks = {"w13": "gate_up_proj", "w2": "down_proj"}
        for own, theirs in (stacks if hasattr(module, "w13") else {"weight": "weight"}).items():
            stored = getattr(module, own), getattr(module, f"{own}_scale")
            weights[f"{name}.{theirs}"] = _multiplied_out(*stored, module.recipe)
    return weights


def assert_same_weights(model, other):
    got, right = weights_of(model), weights_of(other)
    assert got.keys() == right.keys()
    for name in right:
        np.testing.assert_array_equal(got[name], right[name], name)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device), use_cache=False).logits.cpu().double()


def assert_close_logits(model, wide):
    """Rounding an input to e4m3 adds 2.7% of noise in each of up to five layers in a row."""
    got, right = logits(model), logits(wide)
    is_weight_only = {activations for _, activations in schemes(model)} == {"weight_only"}
    assert (got - right).norm() / right.norm() < (0.02 if is_weight_only else 0.1)
