"""vLLM's linear layers, on `fp8.linear`."""

import functools
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.parameter import (
    BlockQuantScaleParameter,
    ChannelQuantScaleParameter,
    GroupQuantScaleParameter,
    ModelWeightParameter,
    PerTensorScaleParameter,
)
from vllm.model_executor.utils import replace_parameter
from vllm_ascend.ops.linear import AscendUnquantizedLinearMethod
from vllm_ascend.quantization.method_adapters import AscendLinearMethod
from vllm_ascend.quantization.methods import AscendLinearScheme

from torch_fp8_ascend.integrations.vllm import formats
from torch_fp8_ascend.integrations.vllm.formats import BLOCK, FP8, Format
from torch_fp8_ascend.integrations.vllm.report import Report
from torch_fp8_ascend.integrations.vllm.warmup import batch_sizes_to_warm_up, most_tokens
from torch_fp8_ascend.ops.library import define
from torch_fp8_ascend.ops.linear import linear
from torch_fp8_ascend.ops.quantize import dequantize, quantize
from torch_fp8_ascend.scaling.quantization import scale_shape
from torch_fp8_ascend.scaling.recipes import Recipe

_MATRIX = {"output_dim": 0, "input_dim": 1}


def _forward(*args: Any) -> torch.Tensor:
    return linear(*args[:4], recipe=args[4], activations=args[5], input_scale=args[6])


# vLLM traces a model once and drops the guards, so no choice by batch size may be traced.
define(
    "vllm_linear(Tensor x, Tensor weight, Tensor scale, Tensor? bias, str recipe, "
    "str activations, Tensor? input_scale) -> Tensor",
    _forward,
    lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]),
)


class _Scheme(AscendLinearScheme):
    """vllm-ascend's attention looks for a scheme, and takes a layer with none to be 16-bit."""

    def __init__(self, held: Format, activations: str) -> None:
        self.held, self.activations = held, activations

    def get_weight(self, input_size: int, output_size: int, *_: object) -> dict[str, torch.Tensor]:
        return {"weight": torch.empty(output_size, input_size, dtype=FP8)}

    def apply(
        self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None, tp_rank: int = 0
    ) -> torch.Tensor:
        scale = getattr(layer, self.held.scale_name)
        input_scale = layer.input_scale if self.activations == "static" else None
        settings = self.held.recipe, self.activations, input_scale
        return torch.ops.fp8_ascend.vllm_linear(x, layer.weight, scale, bias, *settings)


class Linear(AscendLinearMethod):
    """A layer that the checkpoint holds in FP8."""

    def __init__(self, stored: Format, activations: str, report: Report) -> None:
        super().__init__(_Scheme(stored, activations))
        self.stored, self.report, self.most_tokens = stored, report, most_tokens()

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        stored, name, parts = self.stored, layer.prefix, output_partition_sizes
        rows, k = sum(parts), input_size_per_partition
        if stored.has_blocks and k < input_size:
            formats.check_shard(name, "columns", k)
        if stored.recipe == "128x128" and rows < output_size:
            for part in _sharded(layer, parts):
                formats.check_shard(name, "rows", part)
        held = self.quant_method.held = stored.merged(parts)

        def add(key: str, kind: type, data: torch.Tensor, loader: Any, **axes: int) -> None:
            param = kind(data=data, weight_loader=loader, **axes)
            param.tp_rank, param.tp_size = layer.tp_rank, layer.tp_size
            layer.register_parameter(key, param)

        # Only these loaders know that a scale may stand for a block.
        stock = getattr(layer, "weight_loader_v2", extra_weight_attrs["weight_loader"])
        weight = self.quant_method.get_weight(k, rows)["weight"]
        add("weight", ModelWeightParameter, weight, formats.weight_loader(name, stock), **_MATRIX)
        kind, axes = {
            "tensorwise": (PerTensorScaleParameter, {}),
            "rowwise": (ChannelQuantScaleParameter, {"output_dim": 0}),
            "1x128": (GroupQuantScaleParameter, _MATRIX),
            "128x128": (BlockQuantScaleParameter, _MATRIX),
        }[held.recipe]
        if held.recipe == "128x128":
            layer.weight_block_size = [BLOCK, BLOCK]
        loader = formats.scale_loader(name, stock, stored, None if held == stored else output_size)
        scale = formats.unloaded(*scale_shape(weight.shape, Recipe(held.recipe)))
        add(held.scale_name, kind, scale, loader, **axes)
        if stored.activations == "static":
            add("input_scale", PerTensorScaleParameter, formats.unloaded(len(parts)), stock)

    def process_weights_after_loading(self, layer: Any) -> None:
        formats.check_loaded(layer.prefix, layer, self.stored.scale_name)
        if self.quant_method.activations == "static":
            formats.share_input_scale(layer.prefix, layer, "input_scale")
        self.report.log()
        self._warm_up(layer)

    def _warm_up(self, layer: Any) -> None:
        """vLLM's own trial runs leave out some layers, such as those inside latent attention."""
        scheme, (n, k), dtype = self.quant_method, layer.weight.shape, layer.params_dtype
        zeros = functools.partial(torch.zeros, dtype=dtype, device=layer.weight.device)
        # A layer that has a bias may leave it to its caller, or to another rank.
        for bias in (None,) if layer.bias is None else (None, zeros(n)):
            kind = n, k, dtype, bias is None, scheme.held, scheme.activations
            for rows in batch_sizes_to_warm_up(kind, self.most_tokens):
                scheme.apply(layer, zeros(rows, k), bias)


def _sharded(layer: Any, parts: list[int]) -> list[int]:
    """Every rank holds the whole of a lone key or value head."""
    return parts[:1] if getattr(layer, "total_num_kv_heads", None) == 1 else parts


class ExpandedLinear(Linear, AscendUnquantizedLinearMethod):
    """For a layer whose weight vllm-ascend reads by itself, and accepts only in 16 bits."""

    def __init__(self, stored: Format, activations: str, report: Report) -> None:
        Linear.__init__(self, stored, activations, report)
        AscendUnquantizedLinearMethod.__init__(self)

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.weight.dtype == FP8:
            formats.check_loaded(layer.prefix, layer, self.stored.scale_name)
            scale = getattr(layer, self.stored.scale_name).data
            layer.weight.data = dequantize(layer.weight.data, scale, layer.params_dtype)
        AscendUnquantizedLinearMethod.process_weights_after_loading(self, layer)

    apply = AscendUnquantizedLinearMethod.apply


class Router(ExpandedLinear):
    """Most checkpoints leave a router in 16 bits, and not all of them say so."""

    def create_weights(self, layer: Any, *args: Any, **kwargs: Any) -> None:
        super().create_weights(layer, *args, **kwargs)
        load_fp8 = layer.weight.weight_loader

        def load(param: torch.Tensor, loaded_weight: torch.Tensor) -> None:
            if loaded_weight.dtype == FP8:
                load_fp8(param, loaded_weight)
            else:
                param.data = torch.empty_like(param.data, dtype=layer.params_dtype)
                layer.weight_loader(param, loaded_weight)

        layer.weight.weight_loader = load


class OnlineLinear(Linear):
    """A 16-bit layer. It is quantised as soon as it is loaded, so the whole model need not fit."""

    uses_meta_device = True

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        shape = sum(output_partition_sizes), input_size_per_partition
        data = torch.empty(shape, dtype=params_dtype, device="meta")
        loader = extra_weight_attrs["weight_loader"]
        layer.weight = ModelWeightParameter(data=data, weight_loader=loader, **_MATRIX)
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.weight.dtype != FP8:  # vLLM calls this again when the whole model is loaded
            weight, scale = quantize(layer.weight.data, self.stored.recipe)
            replace_parameter(layer, "weight", weight)
            replace_parameter(layer, self.stored.scale_name, scale)
        self.report.log()
        self._warm_up(layer)
