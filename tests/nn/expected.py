"""What an FP8 linear layer must give, from its tensors alone, in float64."""

import numpy as np
import torch

from torch_fp8_ascend.testing import oracle
from torch_fp8_ascend.testing.conversions import RECIPES  # noqa: F401
from torch_fp8_ascend.testing.formats import E4M3, E8M0, FP32, Expected, rounded, values

ACTIVATIONS = ("dynamic", "static", "weight_only")


def raw(tensor):
    """Its dtype, shape and bytes."""
    data = tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy().tobytes()
    return tensor.dtype, tuple(tensor.shape), data


def snapshot(model):
    return {name: raw(tensor) for name, tensor in model.state_dict().items()}


def scale_values(scale):
    return values(scale.view(E8M0) if scale.dtype == torch.uint8 else scale)


def per_element(scale, recipe, shape):
    grid = scale_values(scale).reshape(-(-shape[0] // oracle.BLOCKS[recipe][0]), -1)
    return oracle.per_element(grid, recipe, shape)


def linear(x, weight, weight_scale, bias, recipe, activations, input_scale=None):
    rows, own = x.reshape(-1, x.shape[-1]), "1x128" if recipe == "128x128" else recipe
    a, scales, sums = values(rows), 1.0, oracle.sums_on(x.device, E4M3, x.shape[-1], fast=True)
    if activations == "static":
        scales = scale_values(input_scale).item()
        scales = 2.0 ** np.ceil(np.log2(scales)) if recipe == "1x32" else scales
        a = rounded(rounded(a / scales, FP32), E4M3)
    elif activations == "dynamic":
        a, grid = oracle.quantize(rows, own, E4M3)
        scales = oracle.per_element(grid, own, a.shape)
    else:
        sums = "fp32"
    total = oracle.product(
        a, values(weight), scales, per_element(weight_scale, recipe, weight.shape), sums
    )
    right = oracle.finished(*total, 0.0 if bias is None else values(bias), None, x.dtype)
    shape = (*x.shape[:-1], weight.shape[0])
    return Expected(right.value.reshape(shape), right.error.reshape(shape), x.dtype)


def of_layer(layer, x):
    scheme = layer.recipe, layer.activations, layer.input_scale
    return linear(x, layer.weight, layer.weight_scale, layer.bias, *scheme)
