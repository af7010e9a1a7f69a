"""A linear layer with frozen FP8 weights."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.functional import ScalingType

from torch_fp8_ascend import backends
from torch_fp8_ascend.nn.scheme import FORMAT_KEY, Scheme, scale_shape
from torch_fp8_ascend.ops.library import define
from torch_fp8_ascend.ops.quantize import dequantize, quantize
from torch_fp8_ascend.reference import quantize as reference
from torch_fp8_ascend.scaling.errors import ScaledMMError, check_dtype
from torch_fp8_ascend.scaling.formats import WIDE_DTYPES
from torch_fp8_ascend.scaling.quantization import recipe_name
from torch_fp8_ascend.scaling.recipes import Recipe

E4M3, _OPS = torch.float8_e4m3fn, torch.ops.fp8_ascend

# An op, which Inductor leaves whole: its own kernels cannot write e8m0.
define("to_e8m0(Tensor scale) -> (Tensor, Tensor)", *[reference.rounded_up_to_e8m0] * 2)


class _StraightThrough(torch.autograd.Function):
    """The gradients of a linear layer with the dequantised weight. Rounding x counts as exact."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Any, bias: Any, weight: Any, scale: Any, product: Any) -> torch.Tensor:
        return product(x, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        if inputs[0].requires_grad:
            ctx.save_for_backward(inputs[2], inputs[3])

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors
        of_x = grad @ dequantize(saved[0], saved[1], grad.dtype) if saved else None
        of_bias = grad.sum(0, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        return of_x, of_bias, None, None, None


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
        check_dtype("x", x.dtype, WIDE_DTYPES)
        if x.dim() == 0 or x.shape[-1] != self.in_features:
            raise ScaledMMError(
                f"x must have shape (..., {self.in_features}), but got {tuple(x.shape)}"
            )
        rows, bias = x.reshape(-1, self.in_features), self.bias
        if torch.is_grad_enabled() and (
            x.requires_grad or (bias is not None and bias.requires_grad)
        ):
            out = _StraightThrough.apply(rows, bias, self.weight, self.weight_scale, self._product)
        else:
            out = self._product(rows, bias)
        return out.view(*x.shape[:-1], self.out_features)

    def gemm_arguments(self, rows: torch.Tensor, bias: torch.Tensor | None) -> tuple[Any, ...]:
        """What the layer passes to `torch._scaled_mm`, unless it is weight-only."""
        data, scale = self._quantize(rows)
        weight, weight_scale = self.weight.t(), self.weight_scale.transpose(0, 1)
        # Block scales move the sum into fp32 at every block anyway.
        fast_accum = self.recipe in ("tensorwise", "rowwise")
        return data, weight, scale, weight_scale, bias, None, rows.dtype, fast_accum

    def _product(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        x, bias = x.detach(), None if bias is None else bias.detach()
        if self.activations != "weight_only":
            return torch._scaled_mm(*self.gemm_arguments(x, bias))
        if x.dtype != torch.float32:
            return _OPS.weight_only_linear(x, self.weight, self.weight_scale, bias)
        # The fused kernel multiplies in 16 bits, which would round x.
        weight = dequantize(self.weight, self.weight_scale, x.dtype)
        return F.linear(x, weight, None if bias is None else bias.float())

    def _quantize(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        recipe = "1x128" if self.recipe == "128x128" else self.recipe
        # Under torch.compile, older versions of torch answer True to is_exporting().
        exporting = torch.compiler._is_exporting_flag
        if self.input_scale is None and exporting:
            return reference.quantize(rows, Recipe(recipe), E4M3, native=True)
        if self.input_scale is None:
            return quantize(rows, recipe, E4M3)
        cast = functools.partial(reference.cast, native=True) if exporting else _OPS.cast
        divisor = scale = self.input_scale
        if recipe == "1x32":
            round_up = reference.rounded_up_to_e8m0 if exporting else _OPS.to_e8m0
            divisor, scale = round_up(scale)
        data = cast(rows, divisor, E4M3)
        # Our kernels take one scale beside rowwise ones, but torch-mlir does not.
        if recipe == "tensorwise" or (recipe == "rowwise" and not exporting):
            return data, scale
        scale = scale.expand(rows.shape[0], *self.weight_scale.shape[1:])
        return data, scale.contiguous() if exporting else scale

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
