"""What every module with frozen FP8 weights shares: how they move, and how they are saved."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend import backends
from torch_fp8_ascend.nn import migration
from torch_fp8_ascend.nn.quantizing import E4M3
from torch_fp8_ascend.nn.scheme import FORMAT_KEY, Scheme
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.quantization import recipe_name, scale_shape
from torch_fp8_ascend.scaling.recipes import Recipe

Device = torch.device | str | None


class Fp8Module(torch.nn.Module):
    """Its own buffers are weights and scales, and keep their bits whatever the model's dtype.

    They are no parameters, since libraries take a model's first parameter's dtype for its inputs'.
    """

    _wide_keys: Mapping[str, str] = {}  # for each weight that may be loaded wide, its key then
    _was_transposed = False  # the module that it replaced held its weights as (K, N)

    def __init__(self, recipe: str | ScalingType, activations: str) -> None:
        super().__init__()
        scheme = Scheme(recipe_name(recipe), activations)
        self.recipe, self.activations = scheme.recipe, scheme.activations

    def _add_weight(
        self, name: str, input_scale_name: str, shape: tuple[int, ...], device: Device
    ) -> None:
        """Registers a weight of zeros, its scale, and the static scale of its input if any."""

        def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            raw = torch.uint8 if dtype.itemsize == 1 else dtype
            return torch.zeros(shape, dtype=raw, device=device).view(dtype)

        recipe = Recipe(self.recipe)
        self.register_buffer(name, zeros(shape, E4M3))
        self.register_buffer(f"{name}_scale", zeros(scale_shape(shape, recipe), recipe.scale_dtype))
        input_scale = zeros((1, 1), torch.float32) if self.activations == "static" else None
        self.register_buffer(input_scale_name, input_scale)

    def _scheme(self) -> Scheme:
        return Scheme(self.recipe, self.activations)

    def _lay_out(self) -> None:
        """A chip's MX routine reads a weight as (K, N), and all else reads it as (N, K)."""
        if self.recipe != "1x32" or self.activations == "weight_only":
            return
        for weight in self._stored().values():
            if weight.dtype not in FP8_DTYPES or weight.shape[-1] % 64:
                continue
            device, raw = weight.device, weight.view(torch.uint8)
            target = device.type in backends.by_device_type() and backends.target_for(device)
            laid = raw.mT.contiguous().mT if target and target.scaled_dot else raw.contiguous()
            if laid.stride() != raw.stride():
                weight.data = laid.view(weight.dtype)  # in place, so that tied layers stay tied

    def _stored(self) -> dict[str, torch.Tensor]:
        return dict(self.named_buffers(recurse=False, remove_duplicate=False))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Moves the weights and their scales as bytes, which no change of dtype reaches."""
        stored = self._stored()
        self._buffers.update(dict.fromkeys(stored))
        try:
            super()._apply(fn, recurse)
            stored = {name: _moved(tensor, fn) for name, tensor in stored.items()}
        finally:
            self._buffers.update(stored)
        self._lay_out()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, tensor in self._stored().items():
            if not (keep_vars or tensor.is_contiguous()):  # a file holds it row by row
                destination[prefix + name] = _as_bytes(tensor).contiguous().view(tensor.dtype)
        destination[prefix + FORMAT_KEY] = self._scheme().to_record()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Copies bytes. The stock method would cast a bf16 weight to FP8 with no scale."""
        stored = self._stored()
        given: dict[str, Any] = {}
        absent: list[str] = []

        def take(*_: Any) -> None:
            migration.to_own_format(self, state_dict, prefix)
            given.update({x: state_dict.pop(prefix + x, None) for x in (*stored, FORMAT_KEY)})
            self._check_saved(prefix, given)

        try:
            # As the last hook, it also takes a weight that one of the caller's hooks puts in.
            with self.register_load_state_dict_pre_hook(take):
                super()._load_from_state_dict(
                    state_dict, prefix, local_metadata, strict, absent, unexpected_keys, error_msgs
                )
        except ScaledMMError as error:
            error_msgs.append(str(error))
            return
        loaded = {prefix + name for name, tensor in given.items() if tensor is not None}
        missing_keys.extend(key for key in (*absent, prefix + FORMAT_KEY) if key not in loaded)
        for name, own in stored.items():
            if given[name] is None:
                continue
            if local_metadata.get("assign_to_params_buffers"):
                self._buffers[name] = given[name].detach()
            else:
                _as_bytes(own).copy_(_as_bytes(given[name]))
        self._lay_out()

    def _check_saved(self, prefix: str, given: dict[str, Any]) -> None:
        hint = "fp8.nn.load_checkpoint rebuilds the layers to match a file"
        if (record := given[FORMAT_KEY]) is not None:
            saved = Scheme.from_record(prefix + FORMAT_KEY, record)
            if saved != self._scheme():
                raise ScaledMMError(
                    f"{prefix}{next(iter(given))} was saved with {saved}, but the layer has "
                    f"{self._scheme()}; {hint}"
                )
        for name, own in self._stored().items():
            tensor = given[name]
            if tensor is not None and (tensor.dtype, tensor.shape) != (own.dtype, own.shape):
                raise ScaledMMError(
                    f"{prefix}{name} must be {own.dtype} of shape {tuple(own.shape)}, but got "
                    f"{tensor.dtype} of shape {tuple(tensor.shape)}; {hint}"
                )


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int32)


def _moved(tensor: torch.Tensor, fn: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    raw = _as_bytes(tensor)
    moved = fn(raw)
    if moved.dtype != raw.dtype:  # Module.type casts integers too
        moved = raw.to(moved.device)
    if moved is raw:
        return tensor
    moved = moved.view(tensor.dtype)
    if not torch._has_compatible_shallow_copy_type(tensor, moved):
        return moved
    tensor.data = moved  # in place, as for a parameter, so that tied layers stay tied
    return tensor
