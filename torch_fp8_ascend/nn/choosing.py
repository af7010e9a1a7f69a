"""Which modules `convert` replaces, and what it says of the weights that it must leave."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from torch_fp8_ascend.nn import stacked_experts, surgery
from torch_fp8_ascend.nn.surgery import Names
from torch_fp8_ascend.nn.weight_readers import read_layers
from torch_fp8_ascend.scaling.errors import check_dtype
from torch_fp8_ascend.scaling.formats import WIDE_DTYPES

Filter = Callable[[torch.nn.Module, str], bool]

_NO_GEMM = torch.nn.Embedding, torch.nn.EmbeddingBag, torch.nn.modules.conv._ConvNd
READ = "the model's own code reads those weights"
_OWN_CODE = "their modules are neither linear layers nor stacked experts"
_ADAPTED = "peft has wrapped them; convert first, and add the adapter after"
# Routers and position tables are meant to stay wide, and make up less than this share of a model.
_NOTABLE_SHARE = 0.02


@dataclass
class Choice:
    """It holds names and no modules, so that each weight is freed as soon as it is replaced."""

    layers: list[list[Names]] = field(default_factory=list)  # grouped by the weight they share
    experts: list[Names] = field(default_factory=list)
    converted: int = 0  # elements
    left: dict[str, dict[str, int]] = field(default_factory=dict)  # by reason, then by name

    def leave(self, reason: str, name: str, matrices: list[torch.nn.Parameter]) -> None:
        self.left.setdefault(reason, {})[name or "the model"] = sum(x.numel() for x in matrices)

    def report(self) -> str | None:
        """One message for all that stays wide without the caller asking for it."""
        sizes = {reason: sum(modules.values()) for reason, modules in self.left.items()}
        total = self.converted + sum(sizes.values())
        if sizes.get(_OWN_CODE, 0) <= _NOTABLE_SHARE * total:
            sizes.pop(_OWN_CODE, None)
        if not sizes:
            return None if self.converted else "fp8.nn.convert found no torch.nn.Linear to convert"
        wide = sum(sizes.values())
        lines = [f"fp8.nn.convert left {wide:,} of {total:,} weights ({wide / total:.0%}) wide:"]
        for reason, size in sizes.items():
            first, *rest = self.left[reason]
            more = f" and {len(rest)} more" if rest else ""
            lines.append(f"  {size:,} in {first}{more}, because {reason}")
        return "\n".join(lines)


def choose(model: torch.nn.Module, filter_fn: Filter | None) -> Choice:
    choice, read = Choice(), read_layers(model)
    filter_fn = filter_fn or _default_filter(model)
    adapters = (x for x in model.modules() if hasattr(type(x), "adapter_layer_names"))
    adapted = {part for adapter in adapters for part in adapter.modules()}
    groups: dict[tuple[int, type], list[Names]] = {}
    for module, all_names in surgery.modules_with_names(model):
        matrices = [x for x in module.parameters(recurse=False) if x.dim() > 1 and x.numel()]
        if not matrices or isinstance(module, _NO_GEMM):
            continue
        if (layer := _as_linear(module)) is None:
            choice.leave(_OWN_CODE, all_names[0], matrices)
            continue
        if not (names := [name for name in all_names if filter_fn(layer, name)]):
            continue
        if reason := _ADAPTED if module in adapted else _obstacle(module, read):
            choice.leave(reason, names[0], matrices)
            continue
        for matrix in matrices:
            check_dtype(f"the weight of {names[0]!r}", matrix.dtype, WIDE_DTYPES)
        choice.converted += sum(x.numel() for x in matrices)
        if stacked_experts.is_stacked(module):
            choice.experts.append(names)
        else:
            groups.setdefault((id(module.weight), type(module)), []).append(names)
    choice.layers = list(groups.values())
    return choice


def _as_linear(module: torch.nn.Module) -> torch.nn.Module | None:
    """What a filter is shown. Filters read the attributes of a `torch.nn.Linear`."""
    if isinstance(module, torch.nn.Linear):
        return module
    if stacked_experts.is_stacked(module):
        weight = stacked_experts.first_matrix(module)
    elif (weight := surgery.linear_weight(module)) is None:  # type: ignore[assignment]
        return None
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    layer.bias = module._parameters.get("bias")  # type: ignore[assignment]
    return layer


def _obstacle(module: torch.nn.Module, read: set[torch.nn.Module]) -> str | None:
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        return "accelerate has offloaded them"
    if any(type(x) is not torch.nn.Parameter for x in module.parameters(recurse=False)):
        return "they are sharded, or quantised by another library"
    if module in read:
        return READ
    if stacked_experts.is_stacked(module):
        return stacked_experts.obstacle(module)
    if surgery.linear_weight(module) is None:
        return "a subclass of torch.nn.Linear, or a parametrised one, may compute something else"
    return None


def _default_filter(model: torch.nn.Module) -> Filter:
    """Quantising a weight that must also stay as it is would cost memory and accuracy."""
    modules = list(model.named_modules(remove_duplicate=False))
    kept = {
        id(parameter)
        for name, module in modules
        if _is_head(name) or surgery.linear_weight(module) is None
        for parameter in module.parameters(recurse=False)
    }
    weights = {name: module._parameters.get("weight") for name, module in modules}
    return lambda module, name: not _is_head(name) and id(weights[name]) not in kept


def _is_head(name: str) -> bool:
    return "lm_head" in name.split(".")
