"""Reads a checkpoint's quantization_config, and takes the layers that our kernels serve."""

from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.platforms import current_platform
from vllm_ascend.ops.fused_moe.routed_experts import AscendUnquantizedFusedMoEMethod
from vllm_ascend.ops.linear import AscendUnquantizedLinearMethod
from vllm_ascend.quantization import AscendCompressedTensorsConfig, AscendFp8Config

from torch_fp8_ascend import backends
from torch_fp8_ascend.integrations.vllm import experts, linear
from torch_fp8_ascend.integrations.vllm.formats import BLOCK, Format
from torch_fp8_ascend.integrations.vllm.report import Report, logger

_ONLINE_NAMES = "fp8", "fp8_per_tensor", "fp8_per_channel", "fp8_per_block"
_ONLINE_RECIPES = {
    quant_utils.kFp8StaticTensorSym: "tensorwise",
    quant_utils.kFp8StaticChannelSym: "rowwise",
    quant_utils.kFp8Static128BlockSym: "128x128",
}


def register() -> None:
    register_quantization_config("compressed-tensors")(CompressedTensorsConfig)
    for name in _ONLINE_NAMES:
        register_quantization_config(name)(OnlineConfig)
        if name not in current_platform.supported_quantization:
            current_platform.supported_quantization.append(name)
    # Or vLLM would load a graph that it compiled for the same model without us.
    envs.environment_variables["TORCH_FP8_ASCEND"] = lambda: True


class _Config:
    """Asks `format_of` about each layer. Where it gives None, the next base class decides."""

    linear_method, experts_method = linear.Linear, experts.Experts

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.report = Report()

    def format_of(self, layer: Any, prefix: str) -> Format | None:
        raise NotImplementedError

    def stock_method(self, layer: Any, prefix: str) -> Any:
        return super().get_quant_method(layer, prefix)  # type: ignore[misc]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        is_linear = isinstance(layer, LinearBase)
        stored = (is_linear or isinstance(layer, RoutedExperts)) and self.format_of(layer, prefix)
        target = backends.target_for(torch.device("npu", torch.accelerator.current_device_index()))
        if not stored or target is None:
            return self.stock_method(layer, prefix)
        if not is_linear and (reason := experts.obstacle(layer.moe_config)):
            logger.warning_once("torch_fp8_ascend leaves the experts to vllm-ascend: %s", reason)
            return self.stock_method(layer, prefix)
        # With no FP8 unit, quantising the activations costs time and accuracy, and gains nothing.
        activations = "weight_only" if target.fp8 == "emulated" else stored.activations
        if method := _expanded_method(layer, prefix):
            return method(stored, activations, self.report)
        kind = "linear" if is_linear else "expert"
        self.report[f"{kind} ({stored.recipe}, {activations})"] += 1
        if is_linear:
            return self.linear_method(stored, activations, self.report)
        return self.experts_method(stored, activations, self.report, layer.moe_config)


def _expanded_method(layer: Any, prefix: str) -> type[linear.Linear] | None:
    """Latent attention folds `kv_b_proj` into weights of its own, and routing is done in fp32."""
    if isinstance(layer, GateLinear) or prefix.endswith((".mlp.gate", ".shared_expert_gate")):
        return linear.Router
    return linear.ExpandedLinear if prefix.endswith(".kv_b_proj") else None


class Fp8Config(_Config, AscendFp8Config):
    def format_of(self, layer: Any, prefix: str) -> Format | None:
        has_other_experts = isinstance(layer, RoutedExperts) and self.store_dtype not in (
            None,
            "fp8",
        )
        if has_other_experts or self._is_layer_skipped(prefix):
            return None
        if self.weight_block_size is None:
            return Format("tensorwise", self.activation_scheme)
        if list(self.weight_block_size) == [BLOCK, BLOCK]:
            return Format("128x128", self.activation_scheme, "weight_scale_inv")
        return None


class CompressedTensorsConfig(_Config, AscendCompressedTensorsConfig):
    def format_of(self, layer: Any, prefix: str) -> Format | None:
        if isinstance(layer, RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            prefix += ".0.gate_proj"
        scheme = self.get_scheme_dict(layer, prefix) or {}
        weights, inputs = scheme.get("weights"), scheme.get("input_activations")
        if weights is None or not all(map(_is_fp8, filter(None, (weights, inputs)))):
            return None
        if self._has_run_time_transforms():
            raise ValueError(
                f"{prefix}: the checkpoint's transform_config rotates activations at run time, "
                "which neither torch_fp8_ascend nor vllm-ascend does"
            )
        recipe = {
            "tensor": "tensorwise",
            "channel": "rowwise",
            "group": "1x128" if weights.group_size == BLOCK else None,
            "block": "128x128" if weights.block_structure == [BLOCK, BLOCK] else None,
        }.get(weights.strategy)
        if recipe is None:
            return None
        if inputs is None:
            return Format(recipe, "weight_only")
        if inputs.dynamic is True:
            return Format(recipe, "dynamic", per_token=inputs.strategy != "tensor")
        stored = Format(recipe, "static")
        return stored if inputs.strategy == "tensor" and not stored.has_blocks else None

    def _has_run_time_transforms(self) -> bool:
        groups = (self.quant_description.get("transform_config") or {}).get("config_groups", {})
        places = (use["location"] for group in groups.values() for use in group["apply"])
        return not all(place.startswith("weight_") for place in places)


def _is_fp8(settings: Any) -> bool:
    return settings.type == "float" and settings.num_bits == 8 and settings.symmetric


class OnlineConfig(_Config, OnlineQuantizationConfig):
    """`--quantization fp8` on a 16-bit checkpoint. vLLM uses the one name for FP8 ones too."""

    linear_method, experts_method = linear.OnlineLinear, experts.OnlineExperts

    def __init__(self, args: Any) -> None:
        super().__init__(args)
        self.quant_description: dict[str, Any] = {}  # vllm-ascend reads it from any config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return Fp8Config.from_config(config)

    def format_of(self, layer: Any, prefix: str) -> Format | None:
        resolved = self.resolve_quant_method_cls(type(layer), prefix)
        if resolved is None or _expanded_method(layer, prefix):
            return None
        source, key, pattern, spec, method = resolved
        if spec.weight not in _ONLINE_RECIPES:
            raise ValueError(
                f"{prefix}: torch_fp8_ascend cannot quantise a weight to {spec.weight}"
            )
        self.quantized_layers[prefix] = source.value, key, pattern
        # vLLM's methods for experts name no default, and always quantise their input.
        is_declined = spec.activation is None and getattr(method, "activation_quant_key", None)
        activations = "weight_only" if is_declined else "dynamic"
        return Format(_ONLINE_RECIPES[spec.weight], activations)

    def stock_method(self, layer: Any, prefix: str) -> Any:
        """vLLM's own methods for these are CUDA's."""
        self.quantized_layers.pop(prefix, None)
        if isinstance(layer, RoutedExperts):
            return AscendUnquantizedFusedMoEMethod(layer.moe_config)
        return AscendUnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
