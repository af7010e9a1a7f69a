"""The scheduler of the experts' GEMMs. Rows past the last offset are neither read nor written."""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.gemm.driver import compute_tile
from torch_fp8_ascend.kernels.gemm.tile_order import tile_origin


# fmt: off
@triton.jit(do_not_specialize=["groups"])
def experts_mm_kernel(
    N: tl.tensor, K: tl.tensor, offs: tl.tensor, groups: tl.tensor,
    a: tl.tensor, stride_a: tl.tensor, scale_a: tl.tensor, blocks_a: tl.tensor,
    b: tl.tensor, stride_b: tl.tensor, scale_b: tl.tensor, blocks_b: tl.tensor,
    row_stride_a: tl.tensor, k_stride_a: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    step_b: tl.tensor, step_scale_b: tl.tensor, step_blocks_b: tl.tensor,
    scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    LIMIT: tl.constexpr, LONG_OFFSETS: tl.constexpr, GROUP_M: tl.constexpr, GATED: tl.constexpr,
) -> None:
    """If GATED, each expert's weight has 2N rows: the gate's, and then those of up."""
    programs, turn, start = tl.num_programs(0), tl.program_id(0), 0
    for index in range(groups):
        expert, stop = tl.cast(index, tl.int64), tl.load(offs + index)
        tiles = tl.cdiv(stop - start, BLOCK_M) * tl.cdiv(N, BLOCK_N)
        # Triton 3.6 drops a loop-carried value that only bounds an inner loop, so count waves.
        for wave in range(tl.cdiv(tiles - turn, programs)):
            m0, n0 = tile_origin(turn + wave * programs, stop - start, N,
                                 BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, GROUP_M=GROUP_M)
            w = b + expert * step_b
            scale_w = None if scale_b is None else scale_b + expert * step_scale_b
            blocks_w = None if blocks_b is None else blocks_b + expert * step_blocks_b
            compute_tile(
                m0 + start, n0, stop, N, 0, K, a, stride_a, scale_a, blocks_a,
                w, stride_b, scale_w, blocks_w, None, w if GATED else None, scale_w, blocks_w, None,
                row_stride_a, k_stride_a, row_stride_b, k_stride_b,
                scale_result, out, out2, stride_out, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N,
                BLOCK_K=BLOCK_K, STAGES=STAGES, LIMIT=LIMIT, LONG_OFFSETS=LONG_OFFSETS, shift=N)
        turn = (turn + programs - tiles % programs) % programs
        start = stop
# fmt: on
