"""FP8 scaled GEMM for Ascend NPUs. Importing this takes over `torch._scaled_mm` on `npu`."""

from torch_fp8_ascend import switch as _switch
from torch_fp8_ascend.ops.record import record
from torch_fp8_ascend.switch import disable, enable

__all__ = ["disable", "enable", "record"]

_switch.enable_npu_if_present()
