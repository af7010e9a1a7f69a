"""Stands in for the parts of Huawei's software that are not ops. It runs once vLLM is imported."""

import importlib.machinery
import os
import sys
import types

from sitecustomize import after_import


def fit(module):
    """Runs the decorated function on `module`, once the script has imported that."""

    def decorate(function):
        after_import(module, lambda: function(sys.modules[module]))

    return decorate


@fit("vllm_ascend._build_info")
def _(build):
    """The wheel is built for a 910B. The one for a 950 has the same Python code."""
    if "910" not in os.environ.get("NPU_DOUBLE_SOC", ""):
        build.__device_type__ = "A5"


@fit("vllm_ascend.cpu_binding")
def _(binding):
    """It would ask npu-smi for the topology, and then move this machine's interrupts."""
    binding.bind_cpus = lambda *_, **__: None


def absent(name):
    def refuse(*_, **__):
        raise NotImplementedError(f"[double] {name} has no stand-in")

    refuse.__name__ = name
    return refuse


def provide(name, *functions, **members):
    """A module that only Huawei's software has. Its `functions` can be imported, but not called."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__path__, module.__spec__ = [], importlib.machinery.ModuleSpec(name, None)
    vars(module).update({function: absent(function) for function in functions} | members)
    return module


# PyPI's vLLM is built for CUDA. A build for Ascend has no such extension.
sys.modules["vllm.cumem_allocator"] = None
provide("acl", rt=provide("acl.rt", "memcpy"))
provide("fla_npu")
provide("fla_npu.ops")
provide(
    "fla_npu.ops.ascendc",
    *("causal_conv1d_fn", "causal_conv1d_update", "recurrent_gated_delta_rule"),
    *("chunk_kda_fwd", "recurrent_kda"),
)


@fit("npu_double.kernels")
def _(kernels):
    cann = kernels.tl.extra.cann
    cann.extension = provide(
        "triton.language.extra.cann.extension",
        *("insert_slice", "extract_slice", "get_element"),
        **vars(cann.extension),
    )
    sys.modules["triton.language.extra.cann.libdevice"] = cann.libdevice
    kernels.tl.extra.cann = provide("triton.language.extra.cann", **vars(cann))


@fit("vllm_ascend.ops.triton.triton_utils")
def _(utils):
    """It would ask Triton's driver."""
    utils._NUM_AICORE, utils._NUM_VECTORCORE, utils._UB_SIZE_BYTES = 1, 2, 192 * 1024


@fit("vllm_ascend.compilation.passes.base_pattern")
def _(patterns):
    """It would learn each pattern by running its ops, even those that no layer here calls."""
    from torch._subclasses import FakeTensorMode

    def register(*args, stock=patterns.BasePattern.register):
        with FakeTensorMode(allow_non_fake_inputs=True):
            stock(*args)

    patterns.BasePattern.register = register


@fit("torch_npu")
def _(torch_npu):
    """ATB is a library beside CANN. vllm-ascend loads it on a 910B, and warms it up."""
    torch_npu.op_plugin.atb._atb_ops._register_atb_extensions = lambda: None
    torch_npu._npu_matmul_add_fp32 = lambda *_: None


@fit("npu_double.aten")
def _(_):
    for part in ("attention", "routing"):
        importlib.import_module(f"vllm_double.{part}")
