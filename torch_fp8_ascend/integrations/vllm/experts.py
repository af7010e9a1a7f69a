"""vLLM's routed experts, on `fp8.fused_experts`."""

import functools
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing
from vllm.model_executor.utils import replace_parameter, set_weight_attrs
from vllm_ascend.ascend_config import get_ascend_config
from vllm_ascend.ascend_forward_context import _EXTRA_CTX
from vllm_ascend.ops.fused_moe.dataclass.fused_experts import build_fused_experts_input
from vllm_ascend.ops.fused_moe.moe_comm_method import AllGatherCommImpl, FusedExpertsResult
from vllm_ascend.ops.fused_moe.moe_mlp import maybe_record_event
from vllm_ascend.quantization.method_adapters import AscendFusedMoEMethod
from vllm_ascend.quantization.quant_type import QuantType

from torch_fp8_ascend.integrations.vllm import formats
from torch_fp8_ascend.integrations.vllm.formats import FP8, Format
from torch_fp8_ascend.integrations.vllm.report import Report
from torch_fp8_ascend.integrations.vllm.warmup import batch_sizes_to_warm_up, most_tokens
from torch_fp8_ascend.ops.experts import fused_experts
from torch_fp8_ascend.ops.quantize import quantize
from torch_fp8_ascend.scaling.quantization import scale_shape
from torch_fp8_ascend.scaling.recipes import Recipe

_WEIGHTS = "w13", "w2"


def obstacle(moe: Any) -> str | None:
    """Why `fused_experts` cannot run the experts of this config, if it cannot."""
    config = get_current_vllm_config()
    if moe.activation.value not in ("silu", "gelu", "gelu_tanh"):
        return f"their activation is {moe.activation.value}"
    if moe.swiglu_limit:
        return "their activation is clamped"
    if moe.has_bias:
        return "they have a bias"
    if config.lora_config is not None:
        return "LoRA is on"
    if config.parallel_config.enable_eplb:
        return "--enable-eplb is set"
    if moe.use_ep and get_ascend_config().enable_fused_mc2:
        return "enable_fused_mc2 is set"
    return None


def _keep_largest(stock: formats.Loader) -> formats.Loader:
    """vLLM writes the input scales of an expert's gate and up into one place."""

    @functools.wraps(stock)
    def load(param: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        before = param.data.clone()
        outcome = stock(param, *args, **kwargs)
        param.data.copy_(torch.where(before > param.data, before, param.data))
        return outcome

    return load


class Experts(AscendFusedMoEMethod):
    """Experts that the checkpoint holds in FP8."""

    def __init__(self, stored: Format, activations: str, report: Report, moe: Any) -> None:
        super().__init__(None, moe)  # with no scheme, vllm-ascend moves tokens in 16 bits
        self.stored, self.activations, self.report = stored, activations, report
        self.held = stored.merged([moe.intermediate_size_per_partition] * 2)
        self.most_tokens = most_tokens()

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        stored, name, inner = self.stored, layer.layer_name, intermediate_size_per_partition
        if stored.has_blocks and self.moe.tp_size > 1:
            formats.check_shard(name, "columns", inner, ", or add --enable-expert-parallel")

        def add(key: str, data: torch.Tensor, **attributes: Any) -> None:
            layer.register_parameter(key, param := torch.nn.Parameter(data, requires_grad=False))
            set_weight_attrs(param, extra_weight_attrs | attributes)

        stock = extra_weight_attrs["weight_loader"]
        for key, shape, stored_rows in (
            ("w13", (2 * inner, hidden_size), inner * self.moe.tp_size),
            ("w2", (hidden_size, inner), hidden_size),
        ):
            weight = torch.empty(num_experts, *shape, dtype=FP8)
            add(f"{key}_weight", weight, weight_loader=formats.weight_loader(name, stock))
            spread = None if self.held == stored else stored_rows
            add(
                f"{key}_{stored.scale_name}",
                formats.unloaded(num_experts, *scale_shape(shape, Recipe(self.held.recipe))),
                weight_loader=formats.scale_loader(name, stock, stored, spread),
                quant_method="block" if stored.has_blocks else "channel",
            )
            if stored.activations == "static":
                add(
                    f"{key}_input_scale",
                    formats.unloaded(num_experts),
                    weight_loader=_keep_largest(stock),
                )

    def process_weights_after_loading(self, layer: Any) -> None:
        for key in _WEIGHTS:
            formats.check_loaded(layer.layer_name, layer, f"{key}_{self.stored.scale_name}")
            if self.activations == "static":
                formats.share_input_scale(layer.layer_name, layer, f"{key}_input_scale")
        self.report.log()

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: object = None,
        shared_experts_input: object = None,
    ) -> FusedExpertsResult:
        if layer.apply_router_weight_on_input:  # Llama 4, which picks one expert
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        exchange, expert_map = _EXTRA_CTX.moe_comm_method, layer.ascend_expert_map
        if isinstance(exchange, AllGatherCommImpl):
            # Every rank has every token, so nothing needs to be dispatched.
            ids = topk_ids if expert_map is None else expert_map[topk_ids]
            start = maybe_record_event()  # shared experts may run on a stream beside ours
            out = self._run(layer, x, topk_weights, ids, self.most_tokens)
            return FusedExpertsResult(
                routed_out=out,
                before_dispatch_evt=start,
                shared_activation_overlap_start_evt=start,
                before_combine_evt=start,
            )
        work = build_fused_experts_input(
            hidden_states=x,
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            layer=layer,
            quant_type=QuantType.NONE,
            expert_map=expert_map,
            mc2_mask=layer.ascend_mc2_mask,
            activation=layer.activation,
        )
        return exchange.fused_experts(work, self)

    # Between its dispatch and its combine, vllm-ascend calls these three. The second does it all.

    def supports_fused_activation(self, activation: object) -> bool:
        return True

    def apply_gmm1_act_quant(self, work: Any) -> tuple[torch.Tensor, None]:
        """The rows come sorted by expert. Those past the last expert's are padding."""
        x, groups = work.hidden_states, work.group_list
        ends = groups.cumsum(0) if work.group_list_type == 1 else groups
        rows = torch.arange(len(x), device=x.device)
        ids = (rows[:, None] >= ends).sum(1, keepdim=True, dtype=torch.int32)
        weights = torch.ones_like(ids, dtype=torch.float32)
        most_rows = self.most_tokens * self.moe.experts_per_token // self.moe.ep_size
        return self._run(work.layer, x, weights, ids, most_rows), None

    def apply_gmm2(self, work: object, finished: torch.Tensor, scale: None) -> torch.Tensor:
        return finished

    def _run(
        self, layer: Any, x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor, most_rows: int
    ) -> torch.Tensor:
        is_static, scale_name = self.activations == "static", self.held.scale_name

        def run(x: torch.Tensor, weights: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
            return fused_experts(
                x,
                layer.w13_weight,
                getattr(layer, f"w13_{scale_name}"),
                layer.w2_weight,
                getattr(layer, f"w2_{scale_name}"),
                weights,
                ids,
                recipe=self.held.recipe,
                act_fn=self.moe.activation.value,
                activations=self.activations,
                w13_input_scale=layer.w13_input_scale if is_static else None,
                w2_input_scale=layer.w2_input_scale if is_static else None,
            )

        # Only a call shows how the tokens arrive. The first one is among vLLM's trial runs.
        kind = layer.w2_weight.shape, ids.shape[1], x.dtype, self.held, self.activations
        for rows in batch_sizes_to_warm_up((*kind, self.moe.activation), most_rows):
            shape = rows, ids.shape[1]
            run(x.new_zeros(rows, x.shape[1]), weights.new_zeros(shape), ids.new_full(shape, -1))
        return run(x, weights, ids)


class OnlineExperts(Experts):
    """16-bit experts. They are quantised as soon as their layer is loaded."""

    uses_meta_device = True

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        inner = intermediate_size_per_partition
        for key, shape in (("w13", (2 * inner, hidden_size)), ("w2", (hidden_size, inner))):
            data = torch.empty(num_experts, *shape, dtype=params_dtype, device="meta")
            param = torch.nn.Parameter(data, requires_grad=False)
            layer.register_parameter(f"{key}_weight", param)
            set_weight_attrs(param, extra_weight_attrs)
        if self.stored.recipe != "tensorwise":
            self.held = self.stored  # gate and up are quantised as one
        initialize_online_processing(layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.w13_weight.dtype != FP8:  # vLLM calls this again when the whole model is loaded
            for key in _WEIGHTS:
                weight, scale = self._quantized(getattr(layer, f"{key}_weight").data)
                replace_parameter(layer, f"{key}_weight", weight)
                replace_parameter(layer, f"{key}_{self.held.scale_name}", scale)
        self.report.log()

    def _quantized(self, weights: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.stored.recipe != "tensorwise":
            return quantize(weights, self.stored.recipe)
        data, scales = zip(*(quantize(expert, "tensorwise") for expert in weights), strict=True)
        stacked = torch.stack([x.view(torch.uint8) for x in data]).view(FP8)
        return stacked, torch.stack(scales).repeat(1, weights.shape[1], 1)
