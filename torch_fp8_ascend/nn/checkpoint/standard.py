"""Writes a transformers model's FP8 layers as the tensors and config of a standard format."""

import copy
from typing import Any

import torch

from torch_fp8_ascend.nn.checkpoint.assembly import Assembly, common_scheme, trace_rows
from torch_fp8_ascend.nn.checkpoint.files import Entry, in_memory
from torch_fp8_ascend.nn.checkpoint.publishers import Config, Declared
from torch_fp8_ascend.nn.checkpoint.weights import Fp8Weight, companion_keys, describe_matrices
from torch_fp8_ascend.nn.experts import Experts
from torch_fp8_ascend.nn.scheme import FORMAT_KEY, Scheme
from torch_fp8_ascend.nn.stacked_experts import STACKS
from torch_fp8_ascend.scaling.recipes import Recipe

Tensors = dict[str, torch.Tensor]
_HOST = torch.device("cpu")
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_E8M0 = {"scale_dtype": "torch.uint8"}
# How compressed-tensors spells each recipe, for a weight and for a dynamic input.
_STRATEGIES: dict[str, tuple[Config, Config]] = {
    "tensorwise": ({"strategy": "tensor"}, {"strategy": "tensor"}),
    "rowwise": ({"strategy": "channel"}, {"strategy": "token"}),
    "1x128": ({"strategy": "group", "group_size": 128},) * 2,
    "128x128": (
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128},
    ),
    "1x32": ({"strategy": "group", "group_size": 32, **_E8M0},) * 2,
}


class NoStandardFormat(Exception):
    """Its text says why."""


def export(model: Any, state: Tensors) -> tuple[Tensors, Config]:
    """The tensors under the names that the model's publisher uses, and the quantization_config."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    state = dict(state)
    stored = _take_layers(model, state)
    in_file = trace_rows(
        {key: shape for key, (shape, _) in stored.items()},
        lambda probes: revert_weight_conversion(model, probes),
        lambda: [weight for _, matrices in stored.values() for weight in matrices],
    )
    if not in_file or any(x.is_stack or not key.endswith(".weight") for key, x in in_file.items()):
        raise NoStandardFormat("its publisher does not store each matrix as one layer's weight")
    layers = {key.removesuffix(".weight"): x for key, x in in_file.items()}
    schemes = {name: _scheme(name, assembly) for name, assembly in layers.items()}
    if len(set(schemes.values())) > 1 and in_file.keys() != stored.keys():
        raise NoStandardFormat("its layers have several schemes, and other names in the file")
    state = revert_weight_conversion(model, remove_tied_weights_from_state_dict(state, model))
    # Some readers go by the file's names, and some by the model's.
    wide = {key.removesuffix(".weight") for key, x in state.items() if x.dim() == 2}
    wide |= {name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear)}
    wide -= {name for name, x in model.named_modules() if isinstance(x, torch.nn.Embedding)}
    wide -= {name for name, x in model.named_modules() if f"{name}.weight" in stored}
    is_deepseek = set(schemes.values()) == {Scheme("128x128", "dynamic")} and all(
        size % 128 == 0 for assembly in layers.values() for size in assembly.shape
    )
    for name, assembly in layers.items():
        state |= _tensors(name, assembly, schemes[name], "_inv" if is_deepseek else "")
    config = _deepseek(sorted(wide)) if is_deepseek else _compressed(schemes, sorted(wide))
    return state, config


def _take_layers(model: Any, state: Tensors) -> dict[str, tuple[tuple[int, ...], list[Fp8Weight]]]:
    """Moves the FP8 tensors out of `state`, and describes them under transformers' keys."""
    stored = {}
    for record in [key for key in state if key.endswith(f".{FORMAT_KEY}")]:
        name, scheme = record.rpartition(".")[0], Scheme.from_record(record, state.pop(record))
        declared = Declared(scheme.recipe, scheme.activations)
        module = model.get_submodule(name)
        for own, theirs in (
            STACKS if isinstance(module, Experts) else {"weight": "weight"}
        ).items():
            key = f"{name}.{own}"
            companions: dict[str, Entry] = {
                role: in_memory(other, state.pop(other))
                for role, other in companion_keys(state, key).items()
            }
            data = in_memory(key, state.pop(key))
            stored[f"{name}.{theirs}"] = data.shape, describe_matrices(data, companions, declared)
    _check_kinds(model, stored)
    return stored


def _check_kinds(model: Any, stored: dict[str, Any]) -> None:
    """Other readers quantise only what the model's code builds as a `torch.nn.Linear`."""
    with torch.device("meta"):
        fresh = type(model)(copy.deepcopy(model.config))
    modules = dict(fresh.named_modules(remove_duplicate=False))
    for key in stored:
        name, _, attribute = key.rpartition(".")
        module = modules.get(name)
        if attribute == "weight" and type(module) is not torch.nn.Linear:
            raise NoStandardFormat(f"no standard format quantises a {type(module).__name__}")
        if getattr(module, "is_transposed", False):
            raise NoStandardFormat("no standard format quantises transposed experts")


def _scheme(name: str, assembly: Assembly) -> Scheme:
    scheme = common_scheme(assembly)
    if scheme is None:
        raise NoStandardFormat(f"{name} joins layers that share no scheme")
    if next(assembly.weights).data.dtype != "F8_E4M3":
        raise NoStandardFormat(f"{name} is e5m2")
    span = Recipe(scheme.recipe).span
    if span and scheme.activations == "static":
        raise NoStandardFormat("no standard format has a static input beside block scales")
    if scheme.recipe in ("1x128", "1x32") and assembly.shape[-1] % span:
        raise NoStandardFormat(f"the rows of {name} are not whole groups of {span}")
    return scheme


def _tensors(name: str, assembly: Assembly, scheme: Scheme, suffix: str) -> Tensors:
    data, scale = assembly.read(scheme.recipe, _HOST)
    if scheme.recipe == "1x32":
        scale = scale.view(torch.uint8).flatten(1)[:, : data.shape[1] // 32]
    scale = scale.view(1) if scheme.recipe == "tensorwise" else scale
    tensors = {"weight": data, f"weight_scale{suffix}": scale}
    if (input_scale := assembly.read_input_scale()) is not None:
        tensors["input_scale"] = input_scale.view(1)
    # Views of one stack, or tied weights, would be refused for sharing their memory.
    return {
        f"{name}.{key}": x.clone(memory_format=torch.contiguous_format)
        for key, x in tensors.items()
    }


def _deepseek(wide: list[str]) -> Config:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": wide,
    }


def _compressed(schemes: dict[str, Scheme], wide: list[str]) -> Config:
    kinds = list(dict.fromkeys(schemes.values()))
    groups = [
        _group(kind, [x for x in schemes if schemes[x] == kind] if kinds[1:] else ["Linear"])
        for kind in kinds
    ]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": "mixed-precision" if len(formats) > 1 else formats.pop(),
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": wide,
    }


def _group(scheme: Scheme, targets: list[str]) -> Config:
    weights, dynamic = _STRATEGIES[scheme.recipe]
    inputs = {
        "dynamic": _FP8 | dynamic | {"dynamic": True},
        "static": _FP8 | {"strategy": "tensor", "dynamic": False},
        "weight_only": None,
    }[scheme.activations]
    layout = "mxfp8" if scheme.recipe == "1x32" else "float" if inputs else "naive"
    return {
        "targets": targets,
        "weights": _FP8 | weights | {"dynamic": False},
        "input_activations": inputs,
        "format": f"{layout}-quantized",
    }
