"""Main loops for MX, which Hopper's matrix unit cannot scale. The weights fill its 64 rows.

Each scale is taken 2**17 times too large, so that nothing underflows. An overflow or a NaN then
shows in the tile, and `checked_loop` redoes that tile with the portable loop.
"""

import triton
import triton.language as tl

from torch_fp8_ascend.backends.hopper.slots import FOUR_CODES_A, FOUR_CODES_B, INNER_LOOP
from torch_fp8_ascend.kernels.gemm.mainloops import block_loop
from torch_fp8_ascend.kernels.gemm.scales import swizzled_row
from torch_fp8_ascend.kernels.slots import LOAD_A, LOAD_B


# fmt: off
@triton.jit
def checked_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    acc = INNER_LOOP(a, b, stride_a, stride_b, m0, n0, M, N, k_start, k_stop,
                     blocks_a, row_stride_a, k_stride_a, blocks_b, row_stride_b, k_stride_b,
                     BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K, STAGES=STAGES)
    acc *= 2.0**-17 if blocks_a is None else 2.0**-34
    if tl.sum(acc * 0.0) != 0.0:
        acc = block_loop(a, b, stride_a, stride_b, m0, n0, M, N, k_start, k_stop,
                         blocks_a, row_stride_a, k_stride_a, blocks_b, row_stride_b, k_stride_b,
                         BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=32, STAGES=1)
    return acc


@triton.jit
def diagonal_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """One product of 128 terms keeps its four blocks apart, so the weights load in whole lines.

    Each row of A is loaded four times, and each copy has zeros in all but one of the blocks.
    """
    copy, k = tl.arange(0, 4 * BLOCK_M), tl.arange(0, 128)[None, :]
    row, block = m0 + copy // 4, copy % 4
    own, n = block[:, None] * 32, n0 + tl.arange(0, BLOCK_N)
    kept = (row[:, None] < M) & (k >= own) & (k < own + 32)
    acc = tl.zeros((BLOCK_N, 4 * BLOCK_M), tl.float32)
    for step in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        for first in tl.static_range(0, BLOCK_K, 128):
            k0 = step + first
            scale_w = _enlarged(FOUR_CODES_B(blocks_b, row_stride_b, n, N, k0, k_stop), block)
            codes_x = FOUR_CODES_A(blocks_a, row_stride_a, row, M, k0, k_stop)
            w = LOAD_B(b, stride_b, n0, k0, N, k_stop, ROWS=BLOCK_N, COLUMNS=128)
            x = tl.load(a + row[:, None] * stride_a + k + k0, kept & (k0 < k_stop), 0.0)
            acc += tl.dot(w, tl.trans(x)) * scale_w * _power(codes_x >> (block * 8))[None, :]
    return tl.trans(tl.sum(tl.reshape(acc, (BLOCK_N, BLOCK_M, 4)), 2))


@triton.jit
def folding_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """An FP8 value times a power of two is exact in bf16, so the operands are scaled."""
    m, n, block = m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N), tl.arange(0, 128) // 32
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        for first in tl.static_range(0, BLOCK_K, 128):
            k0 = step + first
            x = LOAD_A(a, stride_a, m0, k0, M, k_stop, ROWS=BLOCK_M, COLUMNS=128)
            if blocks_a is not None:
                scale_x = _enlarged(FOUR_CODES_A(blocks_a, row_stride_a, m, M, k0, k_stop), block)
                x = (x.to(tl.float32) * scale_x).to(tl.bfloat16)
            w = LOAD_B(b, stride_b, n0, k0, N, k_stop, ROWS=BLOCK_N, COLUMNS=128)
            scale_w = _enlarged(FOUR_CODES_B(blocks_b, row_stride_b, n, N, k0, k_stop), block)
            acc = tl.dot((w.to(tl.float32) * scale_w).to(tl.bfloat16), tl.trans(x), acc)
    return tl.trans(acc)


@triton.jit
def consecutive_codes(
    scales: tl.tensor, row_stride: tl.tensor, row: tl.tensor, rows: tl.tensor, k0: tl.tensor,
    K: tl.tensor,
) -> tl.tensor:
    """Each row's four codes from `k0` on, as one word. Nothing narrower is loaded ahead."""
    words, row = scales.to(tl.pointer_type(tl.int32)), tl.minimum(row, rows - 1)
    return tl.load(words + row * (row_stride // 4) + (tl.minimum(k0, K - 1) >> 7))


@triton.jit
def swizzled_codes(
    scales: tl.tensor, row_stride: tl.tensor, row: tl.tensor, rows: tl.tensor, k0: tl.tensor,
    K: tl.tensor,
) -> tl.tensor:
    words, row = scales.to(tl.pointer_type(tl.int32)), tl.minimum(row, rows - 1)
    return tl.load(words + swizzled_row(row, row_stride) // 4 + (tl.minimum(k0, K - 1) >> 7) * 128)


@triton.jit
def span_scales(
    blocks: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor, m0: tl.tensor, k0: tl.tensor,
    M: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tensor:
    """For the pass that unpacks an operand, in one load."""
    EACH: tl.constexpr = BLOCK_K // SPAN
    span = tl.arange(0, ROWS * EACH)
    codes = FOUR_CODES_A(blocks, row_stride, m0 + span // EACH, M, k0 + span % EACH * SPAN, K)
    return (((codes >> (span % 4 * 8)) & 255) << 23).to(tl.float32, bitcast=True)
# fmt: on


@triton.jit
def _enlarged(words: tl.tensor, block: tl.tensor) -> tl.tensor:
    """A row of scales for each word, with a column for each entry of `block`."""
    return _power(words[:, None] >> (block * 8)[None, :])


@triton.jit
def _power(codes: tl.tensor) -> tl.tensor:
    """2**(code - 110), of the lowest byte. The largest codes and NaN's become infinity."""
    return (tl.minimum((codes & 255) + 17, 255) << 23).to(tl.float32, bitcast=True)
