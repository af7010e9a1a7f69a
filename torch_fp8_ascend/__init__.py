"""FP8 scaled GEMM for Ascend NPUs. Importing this takes over `torch._scaled_mm` on `npu`."""

import _torch_fp8_ascend_startup as _startup

_startup.import_torch()

from torch_fp8_ascend import nn
from torch_fp8_ascend import switch as _switch
from torch_fp8_ascend.integrations import adapters as _adapters
from torch_fp8_ascend.integrations import integrate
from torch_fp8_ascend.ops.experts import fused_experts
from torch_fp8_ascend.ops.gemv import bf16fp8bf16_fast_gemv, fp8fp8bf16_fast_gemv
from torch_fp8_ascend.ops.linear import linear
from torch_fp8_ascend.ops.quantize import dequantize, quantize, quantize_with_transpose
from torch_fp8_ascend.runtime.record import record
from torch_fp8_ascend.switch import disable, enable

__all__ = [
    "bf16fp8bf16_fast_gemv",
    "dequantize",
    "disable",
    "enable",
    "fp8fp8bf16_fast_gemv",
    "fused_experts",
    "integrate",
    "linear",
    "nn",
    "quantize",
    "quantize_with_transpose",
    "record",
]

_switch.enable_npu_if_present()
_adapters.watch_for_peft()
