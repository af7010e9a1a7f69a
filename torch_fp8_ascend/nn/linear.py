"""A linear layer with frozen FP8 weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import ScalingType

from torch_fp8_ascend import backends
from torch_fp8_ascend.nn.scheme import FORMAT_KEY, Scheme, scale_shape
from torch_fp8_ascend.ops.linear import linear
from torch_fp8_ascend.scaling.errors import ScaledMMError
from torch_fp8_ascend.scaling.quantization import recipe_name

E4M3 = torch.float8_e4m3fn


class Linear(torch.nn.Module):
    """x @ (weight * weight_scale).T + bias, in x's dtype. x and the bias get gradients.

    `activations` says how x reaches FP8: "dynamic" takes its scales from x, "static" uses
    `input_scale`, and "weight_only" leaves x as it is. `dtype` is the bias's. A new layer holds
    zeros until `load_state_dict` fills it; `convert` and `load_checkpoint` make filled ones.
    """

    # Buffers: libraries take the dtype of a model's first parameter for that of its inputs.
    weight: torch.Tensor
    weight_scale: torch.Tensor
    input_scale: torch.Tensor | None
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str | ScalingType = "rowwise",
        activations: str = "dynamic",
    ) -> None:
        super().__init__()
        scheme = Scheme(recipe_name(recipe), activations)
        self.in_features, self.out_features = in_features, out_features
        self.recipe, self.activations = scheme.recipe, scheme.activations

        def zeros(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
            raw = torch.uint8 if dtype.itemsize == 1 else dtype
            return torch.zeros(shape, dtype=raw, device=device).view(dtype)

        grid = scale_shape(self.recipe, out_features, in_features)
        self.register_buffer("weight", zeros((out_features, in_features), E4M3))
        self.register_buffer("weight_scale", zeros(grid, scheme.scale_dtype))
        input_scale = zeros((1, 1), torch.float32) if activations == "static" else None
        self.register_buffer("input_scale", input_scale)
        offsets = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", torch.nn.Parameter(offsets) if bias else None)
        self._lay_out()

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, {self._scheme()}"
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(
            x,
            self.weight,
            self.weight_scale,
            self.bias,
            recipe=self.recipe,
            activations=self.activations,
            input_scale=self.input_scale,
        )

    def _scheme(self) -> Scheme:
        return Scheme(self.recipe, self.activations)

    def _lay_out(self) -> None:
        """A chip's MX routine reads the weight as (K, N), and all else reads it as (N, K)."""
        weight = self.weight
        if self.recipe != "1x32" or self.activations == "weight_only" or self.in_features % 64:
            return
        target = weight.device.type in backends.by_device_type() and backends.target_for(
            weight.device
        )
        raw = _as_bytes(weight)
        laid = raw.t().contiguous().t() if target and target.scaled_dot else raw.contiguous()
        if laid.stride() != raw.stride():
            weight.data = laid.view(weight.dtype)  # in place, so that tied layers stay tied

    def _stored(self) -> dict[str, torch.Tensor]:
        return dict(self.named_buffers(recurse=False, remove_duplicate=False))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """Moves the weight and its scales as bytes, which no change of dtype reaches."""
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
        if not (keep_vars or self.weight.is_contiguous()):  # a file holds it row by row
            destination[prefix + "weight"] = _as_bytes(self.weight).contiguous().view(E4M3)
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
        given = {name: state_dict.pop(prefix + name, None) for name in (*stored, FORMAT_KEY)}
        try:
            self._check_saved(prefix, given)
        except ScaledMMError as error:
            error_msgs.append(str(error))
            return
        absent: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, absent, unexpected_keys, error_msgs
        )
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
                    f"{prefix}weight was saved with {saved}, but the layer has "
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
