"""The scheduler of a grouped GEMM: every program walks all groups, and takes its turn at tiles."""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.gemm.driver import compute_tile
from torch_fp8_ascend.kernels.gemm.scales import swizzled_row
from torch_fp8_ascend.kernels.gemm.tile_order import tile_origin
from torch_fp8_ascend.kernels.slots import SEEK_A, SEEK_B


# fmt: off
@triton.jit(do_not_specialize=["M", "groups", "k_stride_a", "size_a", "size_b"])
def grouped_mm_kernel(
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    a: tl.tensor, stride_a: tl.tensor, scale_a: tl.tensor, blocks_a: tl.tensor,
    b: tl.tensor, stride_b: tl.tensor, scale_b: tl.tensor, blocks_b: tl.tensor, bias: tl.tensor,
    b2: tl.tensor, scale_b2: tl.tensor, blocks_b2: tl.tensor, bias2: tl.tensor,
    row_stride_a: tl.tensor, k_stride_a: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor, stride_out: tl.tensor,
    offs: tl.tensor, groups: tl.tensor, size_a: tl.tensor, size_b: tl.tensor,
    step_a: tl.tensor, step_scale_a: tl.tensor, step_blocks_a: tl.tensor, step_out: tl.tensor,
    step_b: tl.tensor, step_scale_b: tl.tensor, step_blocks_b: tl.tensor, step_bias: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    LIMIT: tl.constexpr, LONG_OFFSETS: tl.constexpr, GROUP_M: tl.constexpr,
    CUT: tl.constexpr, SWIZZLED: tl.constexpr, PADDED_TO: tl.constexpr, PACKING: tl.constexpr,
) -> None:
    """`offs` divides the dimension CUT. Each `step_` leads from one group's tensor to the next.

    SWIZZLED says that the scales along CUT are swizzled, each group's alone and padded to
    PADDED_TO. `size_a` and `size_b` are their sizes. Offsets count PACKING elements for each of K.
    """
    length = M if CUT == "m" else N if CUT == "n" else K * PACKING
    programs, turn, start, padded = tl.num_programs(0), tl.program_id(0), 0, 0
    # One more pass fills the rows or columns past the last offset with zeros.
    for index in range(groups + (1 if (CUT == "m") or (CUT == "n") else 0)):
        group, stop = tl.minimum(index, groups - 1).to(tl.int64), length
        if CUT is not None:  # whatever the offsets hold, groups stay in order and in bounds
            given = tl.where(index < groups, tl.load(offs + group), length)
            stop = tl.minimum(tl.maximum(given, start), length)
        m_start, m_stop, n_start, n_stop, k_start, k_stop, steps = 0, M, 0, N, 0, K, group
        if CUT == "m":
            m_start, m_stop = start, stop
        elif CUT == "n":
            n_start, n_stop = start, stop
        elif SWIZZLED:  # its blocks start afresh with each group, so the operands move along K
            k_stop, steps = tl.cdiv(stop - start, PACKING), tl.cast(start // PACKING, tl.int64)
        elif CUT == "k":
            k_start, k_stop = start, stop
        rows, columns, own = m_stop - m_start, n_stop - n_start, tl.cdiv(stop - start, PADDED_TO)
        tiles = tl.cdiv(rows, BLOCK_M) * tl.cdiv(columns, BLOCK_N)
        # Triton 3.6 drops a loop-carried value that only bounds an inner loop, so count waves.
        for wave in range(tl.cdiv(tiles - turn, programs)):
            m0, n0 = tile_origin(turn + wave * programs, rows, columns,
                                 BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, GROUP_M=GROUP_M)
            m0, n0, end = m0 + m_start, n0 + n_start, tl.where(index < groups, k_stop, 0)
            at_a, at_b, poison = group * step_blocks_a, group * step_blocks_b, None
            own_stride_a, own_stride_b = row_stride_a, row_stride_b
            if SWIZZLED:
                exist = (start | stop) % PACKING == 0 if CUT == "k" else True  # or it splits a byte
                if CUT != "n":
                    at_a, own_stride_a, exist_a = _find_swizzled(
                        padded, own, size_a, M, m0, m_start, row_stride_a, ALONG_K=CUT == "k")
                    exist &= exist_a
                if CUT != "m":
                    at_b, own_stride_b, exist_b = _find_swizzled(
                        padded, own, size_b, N, n0, n_start, row_stride_b, ALONG_K=CUT == "k")
                    exist &= exist_b
                poison = tl.where(exist | (end <= 0), 0.0, float("nan"))
                end = tl.where(exist, end, 0)
            x, stride_x = SEEK_A(a, stride_a, steps * step_a)
            w, stride_w = SEEK_B(b, stride_b, steps * step_b)
            w2 = None
            if b2 is not None:
                w2, stride_w = SEEK_B(b2, stride_b, steps * step_b)
            compute_tile(
                m0, n0, m_stop, n_stop, k_start, end, x, stride_x,
                None if scale_a is None else scale_a + group * step_scale_a,
                None if blocks_a is None else blocks_a + at_a, w, stride_w,
                None if scale_b is None else scale_b + group * step_scale_b,
                None if blocks_b is None else blocks_b + at_b,
                None if bias is None else bias + group * step_bias, w2,
                None if scale_b2 is None else scale_b2 + group * step_scale_b,
                None if blocks_b2 is None else blocks_b2 + at_b,
                None if bias2 is None else bias2 + group * step_bias,
                own_stride_a, k_stride_a, own_stride_b, k_stride_b,
                scale_result, out + group * step_out, out2, stride_out,
                BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K, STAGES=STAGES, LIMIT=LIMIT,
                LONG_OFFSETS=LONG_OFFSETS, is_summed=k_start < end, has_bias=index < groups,
                poison=poison)
        turn = (turn + programs - tiles % programs) % programs
        start, padded = stop, padded + own


@triton.jit
def _find_swizzled(
    before: tl.tensor, own: tl.tensor, size: tl.tensor, rows: tl.tensor, row0: tl.tensor,
    first_row: tl.tensor, row_stride: tl.tensor, ALONG_K: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The offset and row stride with which `row0` finds its scales, and whether they exist.

    Groups are padded one by one: `before` and `own` count the padded units before and in this one.
    """
    unit = row_stride
    if ALONG_K:
        unit, row_stride = tl.cdiv(rows, 128) * 512, own * 512
    shift = swizzled_row(row0 - first_row, row_stride) - swizzled_row(row0, row_stride)
    before = tl.cast(before, tl.int64)
    return before * unit + shift, row_stride, (before + own) * unit <= size
# fmt: on
