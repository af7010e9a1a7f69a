"""How a checkpoint holds a layer, and how vLLM's loaders are given its tensors."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.model_executor.utils import replace_parameter

FP8 = torch.float8_e4m3fn
BLOCK = 128

Loader = Callable[..., Any]


@dataclass(frozen=True)
class Format:
    recipe: str
    activations: str  # as the checkpoint declares them
    scale_name: str = "weight_scale"
    per_token: bool = False  # inputs get a scale for each token, which needs one for each row

    @property
    def has_blocks(self) -> bool:
        return self.recipe in ("1x128", "128x128")

    def merged(self, parts: list[int]) -> "Format":
        """Where the parts of a weight cannot keep their scales as they are, each row gets one."""
        if self.recipe == "tensorwise" and (len(parts) > 1 or self.per_token):
            return replace(self, recipe="rowwise")
        if self.recipe == "128x128" and any(rows % BLOCK for rows in parts[:-1]):
            return replace(self, recipe="1x128")
        return self


def check_shard(name: str, axis: str, size: int, remedy: str = "") -> None:
    if size % BLOCK:
        raise ValueError(
            f"{name}: tensor parallelism gives each rank {size} {axis} of a weight, which cuts "
            f"through the checkpoint's blocks of {BLOCK}. Lower --tensor-parallel-size{remedy}."
        )


def unloaded(*shape: int) -> torch.Tensor:
    """A scale that shows whether the checkpoint has filled it."""
    return torch.full(shape, torch.nan, dtype=torch.float32)


def check_loaded(name: str, layer: torch.nn.Module, scale_name: str) -> None:
    if getattr(layer, scale_name).data.isnan().any():
        raise ValueError(
            f"{name}.{scale_name} is missing from the checkpoint, in whole or in part, or is NaN"
        )


def share_input_scale(name: str, layer: torch.nn.Module, scale_name: str) -> None:
    """The parts of a layer read one quantised input. The largest of their scales clips nothing."""
    check_loaded(name, layer, scale_name)
    replace_parameter(layer, scale_name, getattr(layer, scale_name).data.amax().reshape(1))


def weight_loader(name: str, stock: Loader) -> Loader:
    """Moves bytes, because a 910B cannot copy a slice of an FP8 tensor."""

    @functools.wraps(stock)
    def load(param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if loaded_weight.dtype != FP8:
            raise ValueError(
                f"{name}: the checkpoint holds a weight of {loaded_weight.dtype}, but its "
                f"quantization_config says {FP8}. If the layer is not quantised, list it there."
            )
        param.data = param.data.view(torch.uint8)
        try:
            return stock(param, loaded_weight.view(torch.uint8), *args, **kwargs)
        finally:
            param.data = param.data.view(FP8)

    return load


def scale_loader(name: str, stock: Loader, stored: Format, spread: int | None) -> Loader:
    """Gives `stock` fp32 scales. With `spread`, it gives one for each of that many rows."""

    @functools.wraps(stock)
    def load(param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        scale, is_single = loaded_weight, stored.recipe == "tensorwise"
        if not scale.is_floating_point() or (is_single and scale.numel() != 1):
            raise ValueError(
                f"{name}: the checkpoint holds a scale of {scale.dtype} and shape "
                f"{tuple(scale.shape)}, but its quantization_config says {stored.recipe} floats"
            )
        scale = scale.float().reshape(-1, 1) if scale.dim() < 2 else scale.float()
        if spread:
            scale = scale.repeat_interleave(spread if is_single else BLOCK, -2)[..., :spread, :]
        return stock(param, scale, *args, **kwargs)

    return load
