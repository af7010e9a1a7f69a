"""What ran on the double. A script may import this, and clear the lists."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    kernel: object  # the Python function
    arguments: dict  # by name; a tensor is given as its dtype
    grid: tuple
    device: int
    stream: int


launches: list[Launch] = []  # Triton kernels
vendor_ops: list[str] = []  # aten ops that CANN would have run
generators: list[str] = []  # "main" or "no-linear", for each kernel that torch_npu generated

# The release that Triton's interpreter stands in for: by default, the one on our target machine.
TRITON_ASCEND = os.environ.get("NPU_DOUBLE_TRITON_ASCEND", "3.2.2")
if TRITON_ASCEND not in ("3.2.0", "3.2.2"):
    raise ValueError(f"NPU_DOUBLE_TRITON_ASCEND must be 3.2.0 or 3.2.2, not {TRITON_ASCEND}")

# Ways in which the chip goes wrong. A script may change the set. docs/testing.md lists them.
faults = set(filter(None, os.environ.get("NPU_DOUBLE_FAULTS", "").split(",")))
if "910" in os.environ.get("NPU_DOUBLE_SOC", ""):
    faults |= {"no-fp8-kernels", "no-fp8-ops"}
if TRITON_ASCEND == "3.2.0":
    faults.add("no-fp8-kernels")


def compile_kernel(k, tile_rows, loaded_tiles):
    """Faults that a self-check cannot meet, since it has other sizes and no epilogue."""
    from triton.compiler.errors import CompilationError

    if "k-208" in faults and k == 208 and tile_rows != 16:
        raise CompilationError(None, None, "[double] the compiler crashed")
    if "epilogue" in faults and loaded_tiles:
        raise CompilationError(None, None, "[double] ub overflow")
