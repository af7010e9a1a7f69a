"""Rewrites a state dict that holds a layer in another form than the model has it.

A file of version 1 may hold a layer whose weight the model reads in FP8, and a Conv1D or experts
wide. `save_pretrained` writes no record, and scales as the standard formats have them.
"""

from typing import Any

import torch

from torch_fp8_ascend.nn.quantizing import quantize_weight
from torch_fp8_ascend.nn.scheme import FORMAT_KEY, Scheme
from torch_fp8_ascend.reference.quantize import dequantize
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.formats import WIDE_DTYPES
from torch_fp8_ascend.scaling.quantization import in_pairs
from torch_fp8_ascend.scaling.recipes import Recipe

State = dict[str, Any]
_STANDARD_SCALES = "weight_scale", "weight_scale_inv"


def to_own_format(module: Any, state: State, prefix: str) -> None:
    """For an FP8 module. What it does not know is left for the module to refuse."""
    key = next((prefix + x for x in _STANDARD_SCALES if prefix + x in state), None)
    if key and prefix + FORMAT_KEY not in state:
        _reshape_scales(module, state, prefix, key)
    elif _holds_wide(module, state, prefix):
        _quantize(module, state, prefix)
    else:
        return
    state[prefix + FORMAT_KEY] = module._scheme().to_record()


def accept_fp8_state(layer: torch.nn.Module) -> None:
    """Lets a layer that stays wide load a saved `Linear`. Its class is not ours, so by a hook."""
    layer.register_load_state_dict_pre_hook(_widen)


def _reshape_scales(module: Any, state: State, prefix: str, key: str) -> None:
    if module._was_transposed:
        raise ScaledMMError(
            f"{prefix}weight has no {FORMAT_KEY}, so it is (K, N) as a Conv1D holds it, but the "
            f"converted layer's is (N, K); fp8.nn.load_checkpoint opens it in the unconverted model"
        )
    scale = state.pop(key)
    if scale.dtype == torch.uint8 and scale.dim() == 2:  # MX codes
        scale = in_pairs(scale)
    state[prefix + "weight_scale"] = scale.view(1, 1) if scale.numel() == 1 else scale
    if (static := state.get(prefix + "input_scale")) is not None:
        state[prefix + "input_scale"] = static.view(-1, 1)


def _holds_wide(module: Any, state: State, prefix: str) -> bool:
    """Beside a record, floats under the module's own key may be FP8 codes that were cast."""
    recorded = module._stored() if prefix + FORMAT_KEY in state else {}
    found = [None if x in recorded else state.get(prefix + x) for x in module._wide_keys.values()]
    return bool(found) and all(x is not None and x.dtype in WIDE_DTYPES for x in found)


def _quantize(module: Any, state: State, prefix: str) -> None:
    """A wide file has no static input scales, so the module keeps its own."""
    own = {name: x for name, x in module._stored().items() if not x.is_meta}
    for name, key in module._wide_keys.items():
        weight = state.pop(prefix + key).detach()
        weight = weight.mT if module._was_transposed else weight
        own[name], own[f"{name}_scale"] = quantize_weight(weight, module.recipe)
    state.update({prefix + name: x for name, x in own.items()})


def _widen(layer: Any, state: State, prefix: str, *_: Any) -> None:
    if all(prefix + name in state for name in (FORMAT_KEY, "weight", "weight_scale")):
        saved = Scheme.from_record(prefix + FORMAT_KEY, state.pop(prefix + FORMAT_KEY))
        state.pop(prefix + "input_scale", None)
        data, scale = state[prefix + "weight"], state.pop(prefix + "weight_scale")
        state[prefix + "weight"] = dequantize(data, scale, Recipe(saved.recipe)).to(
            layer.weight.dtype
        )
