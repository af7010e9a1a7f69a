"""Assembly for NVIDIA's chips, behind switches that no other table sets. Templates splice these."""

import triton
import triton.language as tl


@triton.jit
def await_inputs(OVERLAP: tl.constexpr) -> None:
    """An overlapped launch starts before the kernel ahead of it ends, so this must come first.

    "both" lets the next kernel start early too.
    """
    if OVERLAP is not None:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
    if OVERLAP == "both":
        tl.inline_asm_elementwise(
            "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
        )


@triton.jit
def finished_here(acc: tl.tensor) -> tl.tensor:
    """Stops the compiler from putting off an addition, and so holding two products at once."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, False, 1)
