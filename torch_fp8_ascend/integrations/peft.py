"""LoRA beside frozen FP8 weights. peft's own layer does the work, and only calls ours."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from peft.tuners.lora import layer as lora
from peft.tuners.tuners_utils import BaseTunerLayer

from torch_fp8_ascend import patches
from torch_fp8_ascend.nn import Experts, Linear
from torch_fp8_ascend.nn.stacked_experts import STACKS
from torch_fp8_ascend.patches import Hook


class LoraLinear(lora.Linear):
    def update_layer(self, adapter_name: str, *args: Any, config: Any, **kwargs: Any) -> None:
        """Any other start or variant would take the weight's FP8 codes for its values."""
        variant = self.resolve_lora_variant(config=config)
        if variant is not None or config.init_lora_weights not in (True, False, "gaussian"):
            what = type(variant).__name__ if variant else repr(config.init_lora_weights)
            raise ValueError(
                f"an FP8 layer takes plain LoRA, with init_lora_weights True, False or "
                f"'gaussian', but got {what}"
            )
        super().update_layer(adapter_name, *args, config=config, **kwargs)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        raise ValueError(
            "an adapter cannot be merged into an FP8 weight, whose rounding would erase most of "
            "it: keep it unmerged, or merge it into the original model and convert that"
        )

    def _get_base_layer_device_and_dtype(self, base_layer: Linear) -> tuple[torch.device, None]:
        """peft would cast the adapter to the weight's dtype."""
        return base_layer.weight.device, None


def install() -> None:
    patches.hook_into_peft(_wrap_layer, _find_targets, _retarget_mixture, _check_trained_copy)


def _wrap_layer(stock: Hook, target: Any, adapter_name: str, **options: Any) -> Any:
    base = target.get_base_layer() if isinstance(target, BaseTunerLayer) else target
    if isinstance(base, Linear) and options.get("parameter_name") is None:
        return LoraLinear(target, adapter_name, **options)
    return stock(target, adapter_name, **options)


def _find_targets(stock: Hook, config: Any, model: torch.nn.Module) -> Any:
    if targets := _fp8_parameters(config, model):
        raise ValueError(
            f"the adapter targets {sorted(targets)}, which are FP8 experts or weights: name only "
            f"linear layers in target_modules, or leave those out of convert with filter_fn"
        )
    with _as_if_wide(model):
        return stock(config, model)


def _retarget_mixture(stock: Hook, config: Any, model: torch.nn.Module) -> None:
    """For a mixture, peft adds the experts to "all-linear"."""
    is_shorthand = str(config.target_modules).lower() == "all-linear"
    with _as_if_wide(model):
        stock(config, model)
    if is_shorthand and (targets := _fp8_parameters(config, model)):
        warnings.warn("'all-linear' gives FP8 experts no adapter", stacklevel=2)
        config.target_parameters -= targets
        for pattern in config.rank_pattern, config.alpha_pattern:
            pattern.pop(r".*\.gate_up_proj", None)


def _check_trained_copy(stock: Hook, wrapper: Any) -> None:
    if any(isinstance(x, Linear | Experts) for x in wrapper.original_module.modules()):
        raise ValueError(
            f"peft must train a copy of {wrapper.original_module}, but FP8 weights are frozen: "
            f"leave modules_to_save and a classifier's head out of convert with filter_fn"
        )
    stock(wrapper)


def _fp8_parameters(config: Any, model: torch.nn.Module) -> set[str]:
    """Those of `target_parameters` that peft would find only in the wide model."""
    gone = [
        f".{name}.{parameter}"
        for name, module in model.named_modules()
        if isinstance(module, Linear | Experts)
        for parameter in (STACKS.values() if isinstance(module, Experts) else ["weight"])
    ]
    targets = getattr(config, "target_parameters", None) or ()
    return {target for target in targets if any(x.endswith(f".{target}") for x in gone)}


@contextlib.contextmanager
def _as_if_wide(model: torch.nn.Module) -> Iterator[None]:
    """peft finds its targets by their types and parameters, and skips others in silence."""
    with contextlib.ExitStack() as undo, torch.device("meta"):
        for parent in list(model.modules()):
            for name, child in parent.named_children():
                stand_in: torch.nn.Module
                if isinstance(child, Linear):
                    stand_in = torch.nn.Linear(child.in_features, child.out_features)
                elif isinstance(child, Experts):
                    stand_in = torch.nn.ParameterDict({x: torch.empty(0) for x in STACKS.values()})
                else:
                    continue
                undo.enter_context(patches.replaced(parent, name, stand_in))
        yield
