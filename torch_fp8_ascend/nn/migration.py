"""`load_state_dict` of a model that was converted with another choice of layers.

A file of version 1 may hold a layer whose weight the model reads in FP8, and a Conv1D wide.
"""

import functools
from typing import Any

import torch

from torch_fp8_ascend.nn.linear import Linear
from torch_fp8_ascend.nn.module import quantize_weight
from torch_fp8_ascend.nn.scheme import FORMAT_KEY, Scheme
from torch_fp8_ascend.reference.quantize import dequantize
from torch_fp8_ascend.scaling.formats import WIDE_DTYPES
from torch_fp8_ascend.scaling.recipes import Recipe

State = dict[str, Any]


def accept_fp8_state(layer: torch.nn.Module) -> None:
    """Lets a layer that stays wide load a saved `Linear`."""
    layer.register_load_state_dict_pre_hook(_widen)


def accept_wide_state(layer: Linear, replaced: torch.nn.Module) -> None:
    """Lets a `Linear` load the saved Conv1D or FalconLinear whose place it took."""
    if type(replaced) is not torch.nn.Linear:
        is_transposed = not isinstance(replaced, torch.nn.Linear)
        layer._migrate = functools.partial(_quantize, is_transposed)


def _widen(layer: Any, state: State, prefix: str, *_: Any) -> None:
    if all(prefix + name in state for name in (FORMAT_KEY, "weight", "weight_scale")):
        saved = Scheme.from_record(prefix + FORMAT_KEY, state.pop(prefix + FORMAT_KEY))
        state.pop(prefix + "input_scale", None)
        data, scale = state[prefix + "weight"], state.pop(prefix + "weight_scale")
        state[prefix + "weight"] = dequantize(data, scale, Recipe(saved.recipe)).to(
            layer.weight.dtype
        )


def _quantize(is_transposed: bool, layer: Linear, state: State, prefix: str) -> None:
    weight = state.get(prefix + "weight")
    if weight is not None and weight.dtype in WIDE_DTYPES and prefix + FORMAT_KEY not in state:
        weight = weight.detach().t() if is_transposed else weight.detach()
        own = {name: x for name, x in layer._stored().items() if not x.is_meta}
        own["weight"], own["weight_scale"] = quantize_weight(weight, layer.recipe)
        own[FORMAT_KEY] = layer._scheme().to_record()
        state.update({prefix + name: x for name, x in own.items()})
