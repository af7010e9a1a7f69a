"""Hopper's own main loops, with the signature of the portable ones."""

import triton
import triton.language as tl

from torch_fp8_ascend.backends.hopper.ptx import finished_here
from torch_fp8_ascend.backends.hopper.slots import INNER_LOOP
from torch_fp8_ascend.kernels.gemm.scales import along
from torch_fp8_ascend.kernels.slots import BLOCK_SCALE_A, BLOCK_SCALE_B, DOT, LOAD_A, LOAD_B


# fmt: off
@triton.jit
def deferred_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """Promotes a step's products of 128 terms only once the next loads are under way.

    Triton waits for a product at once, unless only a branch reads it.
    """
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    products = (acc,) * (BLOCK_K // 128)
    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        products = ()
        for first in tl.static_range(0, BLOCK_K, 128):
            w = LOAD_B(b, stride_b, n0, k0 + first, N, k_stop, ROWS=BLOCK_N, COLUMNS=128)
            x = LOAD_A(a, stride_a, m0, k0 + first, M, k_stop, ROWS=BLOCK_M, COLUMNS=128)
            products += (DOT(tl.zeros((BLOCK_M, BLOCK_N), tl.float32), x, w),)
        if k0 + BLOCK_K < k_stop:
            acc = _add_all(acc, products)
    return _add_all(acc, products)


@triton.jit
def deferred_block_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """Likewise, for a step of several blocks. Scales that the loop carried would load twice."""
    last = k_start + tl.maximum(k_stop - k_start - 1, 0) // BLOCK_K * BLOCK_K
    final = _step_scales(blocks_a, row_stride_a, k_stride_a, blocks_b, row_stride_b, k_stride_b,
                         m0, n0, M, N, last, k_stop, BLOCK_M, BLOCK_N, BLOCK_K)
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    products = (acc,) * (BLOCK_K // 128)
    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        scales = _step_scales(blocks_a, row_stride_a, k_stride_a, blocks_b, row_stride_b,
                              k_stride_b, m0, n0, M, N, k0, k_stop, BLOCK_M, BLOCK_N, BLOCK_K)
        products = ()
        for first in tl.static_range(0, BLOCK_K, 128):
            w = LOAD_B(b, stride_b, n0, k0 + first, N, k_stop, ROWS=BLOCK_N, COLUMNS=128)
            x = LOAD_A(a, stride_a, m0, k0 + first, M, k_stop, ROWS=BLOCK_M, COLUMNS=128)
            products += (DOT(tl.zeros((BLOCK_M, BLOCK_N), tl.float32), x, w),)
        if k0 + BLOCK_K < k_stop:
            for index in tl.static_range(len(products)):
                acc += products[index] * (scales[index][0] * scales[index][1])
    for index in tl.static_range(len(products)):
        # An empty block's scale may be infinite. Triton 3.6 crashes if its product goes unread.
        scale = tl.where(last + index * 128 < k_stop, final[index][0] * final[index][1], 0.0)
        acc += products[index] * scale
    return acc


@triton.jit
def halved_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """Multiplies half of the rows at a time, so that promotion holds less in registers."""
    HALF: tl.constexpr = BLOCK_M // 2
    top, bottom = tl.zeros((HALF, BLOCK_N), tl.float32), tl.zeros((HALF, BLOCK_N), tl.float32)
    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        w = LOAD_B(b, stride_b, n0, k0, N, k_stop, ROWS=BLOCK_N, COLUMNS=BLOCK_K)
        x = LOAD_A(a, stride_a, m0, k0, M, k_stop, ROWS=HALF, COLUMNS=BLOCK_K)
        below = LOAD_A(a, stride_a, m0 + HALF, k0, M, k_stop, ROWS=HALF, COLUMNS=BLOCK_K)
        top = finished_here(DOT(top, x, w))
        bottom = DOT(bottom, below, w)
    return _stacked(top, bottom)


@triton.jit
def halved_block_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """Loaded together, the halves would share a barrier, but their scales would spill."""
    HALF: tl.constexpr = BLOCK_M // 2
    zeros = tl.zeros((HALF, BLOCK_N), tl.float32)
    top, bottom = zeros, zeros
    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        w = LOAD_B(b, stride_b, n0, k0, N, k_stop, ROWS=BLOCK_N, COLUMNS=BLOCK_K)
        scale_w = _scales_b(blocks_b, row_stride_b, k_stride_b, n0, N, k0, ROWS=BLOCK_N)
        x = LOAD_A(a, stride_a, m0, k0, M, k_stop, ROWS=HALF, COLUMNS=BLOCK_K)
        scale_x = _scales_a(blocks_a, row_stride_a, k_stride_a, m0, M, k0, ROWS=HALF)
        top = finished_here(top + DOT(zeros, x, w) * (scale_x * scale_w))
        x = LOAD_A(a, stride_a, m0 + HALF, k0, M, k_stop, ROWS=HALF, COLUMNS=BLOCK_K)
        scale_x = _scales_a(blocks_a, row_stride_a, k_stride_a, m0 + HALF, M, k0, ROWS=HALF)
        bottom += DOT(zeros, x, w) * (scale_x * scale_w)
    return _stacked(top, bottom)


@triton.jit
def prefetching_halved_block_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """Each step loads the next one's scales. Given STAGES, they would go through shared memory."""
    HALF: tl.constexpr = BLOCK_M // 2
    zeros, k = tl.zeros((HALF, BLOCK_N), tl.float32), tl.minimum(k_start, k_stop - 1)
    top, bottom = zeros, zeros
    scale_w = _scales_b(blocks_b, row_stride_b, k_stride_b, n0, N, k, ROWS=BLOCK_N)
    scale_top = _scales_a(blocks_a, row_stride_a, k_stride_a, m0, M, k, ROWS=HALF)
    scale_bottom = _scales_a(blocks_a, row_stride_a, k_stride_a, m0 + HALF, M, k, ROWS=HALF)
    for k0 in range(k_start, k_stop, BLOCK_K):
        ahead = tl.minimum(k0 + BLOCK_K, k_stop - 1)
        w = LOAD_B(b, stride_b, n0, k0, N, k_stop, ROWS=BLOCK_N, COLUMNS=BLOCK_K)
        next_w = _scales_b(blocks_b, row_stride_b, k_stride_b, n0, N, ahead, ROWS=BLOCK_N)
        x = LOAD_A(a, stride_a, m0, k0, M, k_stop, ROWS=HALF, COLUMNS=BLOCK_K)
        next_top = _scales_a(blocks_a, row_stride_a, k_stride_a, m0, M, ahead, ROWS=HALF)
        top = finished_here(top + DOT(zeros, x, w) * (scale_top * scale_w))
        x = LOAD_A(a, stride_a, m0 + HALF, k0, M, k_stop, ROWS=HALF, COLUMNS=BLOCK_K)
        next_bottom = _scales_a(blocks_a, row_stride_a, k_stride_a, m0 + HALF, M, ahead, ROWS=HALF)
        bottom += DOT(zeros, x, w) * (scale_bottom * scale_w)
        scale_w, scale_top, scale_bottom = next_w, next_top, next_bottom
    return _stacked(top, bottom)


@triton.jit
def segmented_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """For a group along K: a head, whole steps, and a rest. Only whole steps load as vectors."""
    edge = tl.cdiv(k_start, BLOCK_K) * BLOCK_K
    last = k_stop // BLOCK_K * BLOCK_K
    starts = k_start, edge, tl.maximum(edge, last)
    stops = tl.minimum(edge, k_stop), last, k_stop
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for i in tl.static_range(3):
        acc += INNER_LOOP(a, b, stride_a, stride_b, m0, n0, M, N, starts[i], stops[i],
                          blocks_a, row_stride_a, k_stride_a, blocks_b, row_stride_b, k_stride_b,
                          BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K, STAGES=STAGES)
    return acc


@triton.jit
def swapped_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """B @ A.T, transposed once at the end. The slots of A and B must be exchanged too."""
    swapped = INNER_LOOP(b, a, stride_b, stride_a, n0, m0, N, M, k_start, k_stop,
                         blocks_b, row_stride_b, k_stride_b, blocks_a, row_stride_a, k_stride_a,
                         BLOCK_M=BLOCK_N, BLOCK_N=BLOCK_M, BLOCK_K=BLOCK_K, STAGES=STAGES)
    return tl.trans(swapped)


@triton.jit
def _step_scales(
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k0: tl.tensor, k_stop: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A's and B's for each block of a step. Past the end, they repeat the last block's."""
    scales = ()
    for first in tl.static_range(0, BLOCK_K, 128):
        k = tl.minimum(k0 + first, k_stop - 1)
        of_a = _scales_a(blocks_a, row_stride_a, k_stride_a, m0, M, k, ROWS=BLOCK_M)
        of_b = _scales_b(blocks_b, row_stride_b, k_stride_b, n0, N, k, ROWS=BLOCK_N)
        scales += ((of_a, of_b),)  # type: ignore[assignment]
    return scales


@triton.jit
def _scales_a(
    scales: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor, m0: tl.tensor, M: tl.tensor,
    k: tl.tensor, ROWS: tl.constexpr,
) -> tl.tensor:
    return along(BLOCK_SCALE_A(scales, row_stride, k_stride, m0, M, k // 128, ROWS=ROWS), AXIS=0)


@triton.jit
def _scales_b(
    scales: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor, n0: tl.tensor, N: tl.tensor,
    k: tl.tensor, ROWS: tl.constexpr,
) -> tl.tensor:
    return along(BLOCK_SCALE_B(scales, row_stride, k_stride, n0, N, k // 128, ROWS=ROWS), AXIS=1)
# fmt: on


@triton.jit
def _add_all(acc: tl.tensor, products: tl.tensor) -> tl.tensor:
    for index in tl.static_range(len(products)):
        acc += products[index]
    return acc


@triton.jit
def _stacked(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.join(top, bottom), (2, 0, 1)), [2 * top.shape[0], top.shape[1]])
