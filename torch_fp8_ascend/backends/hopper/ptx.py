"""Inline PTX. With programmatic dependent launch (PDL), a kernel starts before the last ends."""

import triton
import triton.language as tl


@triton.jit
def pdl_wait() -> None:
    tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def pdl_wait_and_launch_next() -> None:
    pdl_wait()
    tl.inline_asm_elementwise(
        "griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1
    )


def pdl_entry(launches_next: bool) -> triton.JITFunction:
    return pdl_wait_and_launch_next if launches_next else pdl_wait


@triton.jit
def prefetch_to_l2(addresses: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; // $0", "=r,l", [addresses], tl.int32, False, 1
    )


@triton.jit
def finished_here(acc: tl.tensor) -> tl.tensor:
    """Stops the compiler from putting off an addition, and so holding two products at once."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [acc], tl.float32, False, 1)
