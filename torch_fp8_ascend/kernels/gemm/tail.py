"""Zeros the rows past a grouped GEMM's last offset, and touches no others."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["groups", "size"])
def zero_tail_kernel(
    out: tl.tensor, ends: tl.tensor, groups: int, N: int, size: int, BLOCK: tl.constexpr
) -> None:
    first, lanes = tl.load(ends + groups - 1) * N + tl.program_id(0) * BLOCK, tl.arange(0, BLOCK)
    for start in range(first, size, tl.num_programs(0) * BLOCK):
        tl.store(out + start + lanes, 0.0, lanes < tl.minimum(size - start, BLOCK).to(tl.int32))
