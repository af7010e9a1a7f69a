"""What an FP8 linear layer must give, from its tensors alone, in float64."""

import numpy as np
import torch

from tests import reference
from tests.inputs import E4M3, FP32
from tests.reference import FP32_STEP, Expected, rounded

RECIPES = ("tensorwise", "rowwise", "1x128", "128x128", "1x32")
ACTIVATIONS = ("dynamic", "static", "weight_only")
WHOLE = 2**30
BLOCKS = dict(
    zip(RECIPES, [(WHOLE, WHOLE), (1, WHOLE), (1, 128), (128, 128), (1, 32)], strict=True)
)


def raw(tensor):
    """Its dtype, shape and bytes."""
    data = tensor.detach().reshape(-1).view(torch.uint8).cpu().numpy().tobytes()
    return tensor.dtype, tuple(tensor.shape), data


def snapshot(model):
    return {name: raw(tensor) for name, tensor in model.state_dict().items()}


def scale_values(scale):
    if scale.dtype in (torch.float8_e8m0fnu, torch.uint8):
        return 2.0 ** (scale.view(torch.uint8).cpu().numpy().astype(float) - 127)
    return scale.cpu().double().numpy()


def spread(scale, recipe, shape):
    """The scale of each element."""
    (height, width), grid = BLOCKS[recipe], scale_values(scale)
    grid = grid.reshape(-(-shape[0] // height), -1)
    return grid[np.ix_(np.arange(shape[0]) // height, np.arange(shape[1]) // width)]


def dynamic_scales(x, recipe):
    (height, width), scales = BLOCKS[recipe], np.empty_like(x)
    for row in range(0, x.shape[0], height):
        for column in range(0, x.shape[1], width):
            block = np.s_[row : row + height, column : column + width]
            amax = abs(x[block]).max()
            if recipe == "1x32":  # the OCP rule
                scales[block] = 2.0 ** (np.floor(np.log2(max(amax, 2.0**-119))) - 8)
            else:
                scales[block] = max(rounded(amax / 448, FP32), 2.0**-126)
    return scales


def linear(x, weight, weight_scale, bias, recipe, activations, input_scale=None):
    a = reference.values(x).reshape(-1, x.shape[-1])
    b, b_scales = reference.values(weight), spread(weight_scale, recipe, weight.shape)
    offset = 0.0 if bias is None else reference.values(bias)
    if activations == "weight_only":
        value, size = a @ (b * b_scales).T, abs(a) @ abs(b * b_scales).T
        error = (a.shape[1] + 4) * FP32_STEP * size
    else:
        if activations == "static":
            a_scales = np.full_like(a, scale_values(input_scale).item())
            if recipe == "1x32":
                a_scales = 2.0 ** np.ceil(np.log2(a_scales))
        else:
            a_scales = dynamic_scales(a, "1x128" if recipe == "128x128" else recipe)
        codes = torch.tensor(rounded(rounded(a / a_scales, FP32), E4M3)).to(E4M3).to(x.device)
        value, error = _sum_of_blocks(codes, weight.to(x.device), a_scales, b_scales, recipe)
    error = error + 2 * FP32_STEP * (abs(value) + abs(offset))
    shape = (*x.shape[:-1], weight.shape[0])
    return Expected((value + offset).reshape(shape), error.reshape(shape), x.dtype)


def _sum_of_blocks(a, b, a_scales, b_scales, recipe):
    width, parts = BLOCKS[recipe][1], []
    for start in range(0, a.shape[1], width):
        scales = (torch.tensor(side[:, start]) for side in (a_scales, b_scales))
        x, y = a[:, start : start + width], b[:, start : start + width]
        parts.append(reference.scaled_mm(x, y.t(), *scales, None, None, FP32, True))
    joining = len(parts) * FP32_STEP * sum(abs(part.value) for part in parts)
    return sum(part.value for part in parts), sum(part.error for part in parts) + joining


def of_layer(layer, x):
    scheme = layer.recipe, layer.activations, layer.input_scale
    return linear(x, layer.weight, layer.weight_scale, layer.bias, *scheme)
