"""The tile driver: main loop, scales, bias and epilogue, for every scheduler and template."""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.gemm.scales import along
from torch_fp8_ascend.kernels.slots import EPILOGUE, MAIN_LOOP, SCALE_A, SCALE_B


# fmt: off
@triton.jit
def compute_tile(
    m0: tl.tensor, n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    a: tl.tensor, stride_a: tl.tensor, scale_a: tl.tensor, blocks_a: tl.tensor,
    b: tl.tensor, stride_b: tl.tensor, scale_b: tl.tensor, blocks_b: tl.tensor, bias: tl.tensor,
    b2: tl.tensor, scale_b2: tl.tensor, blocks_b2: tl.tensor, bias2: tl.tensor,
    row_stride_a: tl.tensor, k_stride_a: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    LIMIT: tl.constexpr, LONG_OFFSETS: tl.constexpr,
    is_summed: tl.tensor = None, has_bias: tl.tensor = None, poison: tl.tensor = None,
    shift: tl.tensor = 0,
) -> None:
    """The tile at (m0, n0), which ends at M and N at the latest.

    A second weight, `b2`, lies as `b` does and gives a second accumulator, from the rows `shift`
    further on. A scheduler can take the scales or the bias from one tile, or make the tile NaN
    with `poison`.
    """
    if LONG_OFFSETS:
        stride_a, stride_b = tl.cast(stride_a, tl.int64), tl.cast(stride_b, tl.int64)
        row_stride_a, k_stride_a = tl.cast(row_stride_a, tl.int64), tl.cast(k_stride_a, tl.int64)
        row_stride_b, k_stride_b = tl.cast(row_stride_b, tl.int64), tl.cast(k_stride_b, tl.int64)
        stride_out = tl.cast(stride_out, tl.int64)
    m_scaled, n_scaled = M, N
    if is_summed is not None:  # an empty sum's scales may be infinite. A limit of 0 loads them as 1
        m_scaled, n_scaled = tl.where(is_summed, M, 0), tl.where(is_summed, N, 0)
    biased = N if has_bias is None else tl.where(has_bias, N, 0)
    first = MAIN_LOOP(a, b, stride_a, stride_b, m0, n0, M, N, k_start, k_stop,
                      blocks_a, row_stride_a, k_stride_a, blocks_b, row_stride_b, k_stride_b,
                      BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K, STAGES=STAGES)
    second = None
    if b2 is not None:
        # One loop over both weights would overflow a 950's UB, and make each of a 910B's two
        # vector cores decode all of them.
        second = MAIN_LOOP(a, b2, stride_a, stride_b, m0, n0 + shift, M, N + shift, k_start, k_stop,
                           blocks_a, row_stride_a, k_stride_a, blocks_b2, row_stride_b, k_stride_b,
                           BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K, STAGES=STAGES)
        second = apply_scales(second, scale_a, scale_b2, m0, n0 + shift, m_scaled,
                              n_scaled + shift, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N)
        second = add_bias(second, bias2, n0 + shift, biased + shift)
    first = apply_scales(first, scale_a, scale_b, m0, n0, m_scaled, n_scaled,
                         BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N)
    if poison is not None:
        first += poison
    first = add_bias(first, bias, n0, biased)
    EPILOGUE(first, second, scale_result, out, out2, stride_out, m0, n0, M, N,
             BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, LIMIT=LIMIT)


@triton.jit
def apply_scales(
    acc: tl.tensor, scale_a: tl.tensor, scale_b: tl.tensor, m0: tl.tensor, n0: tl.tensor,
    M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Those that are the same all along K."""
    if scale_a is not None:
        by_row = SCALE_A(scale_a, m0, M, ROWS=BLOCK_M)
        acc = acc * along(by_row, AXIS=0)
    if scale_b is not None:
        by_column = SCALE_B(scale_b, n0, N, ROWS=BLOCK_N)
        acc = acc * along(by_column, AXIS=1)
    return acc
# fmt: on


@triton.jit
def add_bias(acc: tl.tensor, bias: tl.tensor, n0: tl.tensor, N: tl.tensor) -> tl.tensor:
    if bias is not None:
        n = n0 + tl.arange(0, acc.shape[1])
        acc = acc + tl.load(bias + n, n < N, 0.0).to(tl.float32)[None, :]
    return acc
