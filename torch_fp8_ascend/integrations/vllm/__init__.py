"""Serves FP8 checkpoints in vLLM. This module imports none of vLLM until `install`."""

import functools
import inspect
import pkgutil
import warnings

from torch_fp8_ascend.runtime.environment import installed

TRIED = {"vllm": "0.35.0", "vllm-ascend": "0.35.0rc1"}

_ASCEND = "vllm_ascend.quantization."
_MOE = "vllm_ascend.ops.fused_moe."
# What we override or call on their classes, and so no import checks, with its first parameters.
_HOOKS = {
    _ASCEND + "configs.fp8_config:AscendFp8Config": {
        "get_quant_method": "self layer prefix",
        "_is_layer_skipped": "self prefix",
    },
    _ASCEND + "configs.compressed_tensors_config:AscendCompressedTensorsConfig": {
        "get_quant_method": "self layer prefix",
        "get_scheme_dict": "self layer layer_name",
        "_add_fused_moe_to_target_scheme_map": "self",
    },
    _ASCEND + "method_adapters:AscendLinearMethod": {
        "create_weights": "self layer input_size_per_partition output_partition_sizes input_size "
        "output_size params_dtype",
        "apply": "self layer x bias",
    },
    _ASCEND + "method_adapters:AscendFusedMoEMethod": {
        "create_weights": "self layer num_experts hidden_size intermediate_size_per_partition "
        "params_dtype",
        "apply": "self layer x topk_weights topk_ids shared_experts shared_experts_input",
    },
    _ASCEND + "methods:AscendMoEScheme": {
        "supports_fused_activation": "self activation",
        "apply_gmm1_act_quant": "self mlp_compute_input",
        "apply_gmm2": "self mlp_compute_input hidden_states act_out_scale",
    },
    _MOE + "moe_comm_method:MoECommMethod": {
        "fused_experts": "self fused_experts_input quant_method"
    },
    "vllm.model_executor.layers.quantization.online.base:OnlineQuantizationConfig": {
        "resolve_quant_method_cls": "self layer_cls prefix"
    },
}


@functools.cache
def install() -> None:
    """vLLM calls this in each of its processes, through an entry point."""
    try:
        from vllm.platforms import current_platform

        if current_platform.device_type != "npu":
            raise RuntimeError("vllm-ascend is not its platform")
        # vllm-ascend must patch vLLM, and take the names of the formats, before we do.
        current_platform.pre_register_and_update()
        _check_hooks()
        from torch_fp8_ascend.integrations.vllm import configs
    except Exception as error:  # another version can fail to import in any way
        warnings.warn(
            f"torch_fp8_ascend leaves this vLLM unchanged, because of {error!r}. {versions()}",
            stacklevel=2,
        )
    else:
        configs.register()


def versions() -> str:
    found = ", ".join(f"{name} {installed(name) or 'not installed'}" for name in TRIED)
    tried = " with ".join(f"{name} {version}" for name, version in TRIED.items())
    return f"Found {found}. The plugin was tried on {tried}."


def _check_hooks() -> None:
    for owner, methods in _HOOKS.items():
        for name, names in methods.items():
            wanted = names.split()
            found = list(inspect.signature(pkgutil.resolve_name(f"{owner}.{name}")).parameters)
            if found[: len(wanted)] != wanted:
                raise TypeError(f"{owner}.{name} takes {found}, not {wanted}")
