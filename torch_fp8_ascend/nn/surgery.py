"""Swaps the linear layers of a model in place."""

from collections.abc import Iterator

import torch

from torch_fp8_ascend.nn.linear import Linear
from torch_fp8_ascend.nn.module import Fp8Module
from torch_fp8_ascend.nn.scheme import Scheme

# A model reaches a module by one name or by several.
Names = list[str]


def linear_weight(module: torch.nn.Module) -> torch.Tensor | None:
    """The (N, K) weight of a module that a `Linear` can replace. Conv1D holds its transpose."""
    weight, kind = module._parameters.get("weight"), type(module)
    name = kind.__name__ if kind.__module__.startswith("transformers") else None
    if weight is None or type(weight) is not torch.nn.Parameter:
        return None
    if name == "Conv1D":
        return weight.detach().t()
    return weight.detach() if kind is torch.nn.Linear or name == "FalconLinear" else None


def is_transposed(module: torch.nn.Module) -> bool:
    """Whether the model's own class for this module holds its weights as (K, N)."""
    if isinstance(module, Fp8Module):
        return module._was_transposed
    return type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False)


def modules_with_names(model: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, Names]]:
    names: dict[torch.nn.Module, Names] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        names.setdefault(module, []).append(name)
    return iter(names.items())


def fp8_layer(
    scheme: Scheme,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    input_scale: torch.Tensor | None,
    bias: torch.nn.Parameter | None,
) -> Linear:
    n, k = weight.shape
    layer = Linear(k, n, device="meta", recipe=scheme.recipe, activations=scheme.activations)
    layer.weight, layer.weight_scale, layer.input_scale = weight, weight_scale, input_scale
    layer.bias = bias
    layer._lay_out()
    return layer


def replace(model: torch.nn.Module, names: Names, layer: torch.nn.Module) -> None:
    old = model.get_submodule(names[0])
    layer.training = old.training
    if isinstance(layer, Fp8Module):
        layer._was_transposed = is_transposed(old)
    vars(layer).update(
        {name: hooks for name, hooks in vars(old).items() if name.startswith("_forward_")}
    )
    if hook := getattr(old, "_hf_hook", None):  # it brings the input to this layer's device
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)
    if old is model:  # it has no parent to hold another object
        model.__class__, model.__dict__ = type(layer), vars(layer)
        return
    for name in names:
        model.set_submodule(name, layer)


def close_fast_paths(model: torch.nn.Module) -> None:
    """In eval mode PyTorch's encoder passes its layers' weights straight to a fused op."""
    for module in model.modules():
        is_encoder = isinstance(module, torch.nn.TransformerEncoder)
        is_layer = isinstance(module, torch.nn.TransformerEncoderLayer)
        if (is_encoder or is_layer) and any(isinstance(sub, Linear) for sub in module.modules()):
            setattr(module, "use_nested_tensor" if is_encoder else "activation_relu_or_gelu", False)
