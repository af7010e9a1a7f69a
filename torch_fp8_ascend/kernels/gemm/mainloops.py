"""Each gives one fp32 tile of A @ B.T over k from `k_start` to `k_stop`.

That includes the scales that change along K, which are in `blocks_a` and `blocks_b`. K is counted
in stored elements, so for FP4 in bytes. All must stay within what Triton-Ascend 3.2 parses.
"""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import decode_e4m3
from torch_fp8_ascend.kernels.gemm.dots import fp4_dot
from torch_fp8_ascend.kernels.gemm.scales import along, load_codes
from torch_fp8_ascend.kernels.slots import (
    BLOCK_SCALE_A,
    BLOCK_SCALE_B,
    CODES_A,
    DOT,
    LOAD_A,
    LOAD_B,
    MX_DOT,
    RESCALE,
)


# fmt: off
@triton.jit
def plain_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """For scales that are the same all along K."""
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        w = LOAD_B(b, stride_b, n0, k0, N, k_stop, ROWS=BLOCK_N, COLUMNS=BLOCK_K)
        x = LOAD_A(a, stride_a, m0, k0, M, k_stop, ROWS=BLOCK_M, COLUMNS=BLOCK_K)
        acc = DOT(acc, x, w)
    return acc


@triton.jit
def block_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """A step is one block, whose product is scaled as it joins the accumulator."""
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        block = k0 // BLOCK_K
        w = LOAD_B(b, stride_b, n0, k0, N, k_stop, ROWS=BLOCK_N, COLUMNS=BLOCK_K)
        scale_w = None  # a 16-bit operand has none
        if blocks_b is not None:
            scale_w = BLOCK_SCALE_B(blocks_b, row_stride_b, k_stride_b, n0, N, block, ROWS=BLOCK_N)
            scale_w = along(scale_w, AXIS=1)
        x = LOAD_A(a, stride_a, m0, k0, M, k_stop, ROWS=BLOCK_M, COLUMNS=BLOCK_K)
        scale_x = None
        if blocks_a is not None:
            scale_x = BLOCK_SCALE_A(blocks_a, row_stride_a, k_stride_a, m0, M, block, ROWS=BLOCK_M)
            scale_x = along(scale_x, AXIS=0)
        product = DOT(tl.zeros((BLOCK_M, BLOCK_N), tl.float32), x, w)
        acc += RESCALE(product, scale_x, scale_w)
    return acc


@triton.jit
def unaligned_block_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """A group along K can start inside a block, so a first step goes up to that block's end."""
    edge = tl.cdiv(k_start, BLOCK_K) * BLOCK_K
    head = block_loop(a, b, stride_a, stride_b, m0, n0, M, N, k_start, tl.minimum(edge, k_stop),
                      blocks_a, row_stride_a, k_stride_a, blocks_b, row_stride_b, k_stride_b,
                      BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K, STAGES=STAGES)
    rest = block_loop(a, b, stride_a, stride_b, m0, n0, M, N, edge, k_stop,
                      blocks_a, row_stride_a, k_stride_a, blocks_b, row_stride_b, k_stride_b,
                      BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, BLOCK_K=BLOCK_K, STAGES=STAGES)
    return head + rest


@triton.jit
def nvfp4_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """An FP4 value times its e4m3 scale is exact in fp16, so the operands are scaled."""
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        w = LOAD_B(b, stride_b, n0, k0, N, k_stop, ROWS=BLOCK_N, COLUMNS=BLOCK_K)
        x = LOAD_A(a, stride_a, m0, k0, M, k_stop, ROWS=BLOCK_M, COLUMNS=BLOCK_K)
        scale_w, scale_x = tl.zeros(w.shape, tl.float32), tl.zeros(x.shape, tl.float32)
        for part in tl.static_range(BLOCK_K // 8):
            block = tl.minimum(k0 + part * 8, k_stop - 1) // 8  # never the padding
            # A product in fp32, where Ascend can compile neither `where` nor this in fp16.
            covered = ((tl.arange(0, BLOCK_K) >> 3) == part).to(tl.float32)[None, :]
            codes_w = BLOCK_SCALE_B(blocks_b, row_stride_b, k_stride_b, n0, N, block, ROWS=BLOCK_N)
            scale_w += decode_e4m3(codes_w).to(tl.float32)[:, None] * covered
            codes_x = BLOCK_SCALE_A(blocks_a, row_stride_a, k_stride_a, m0, M, block, ROWS=BLOCK_M)
            scale_x += decode_e4m3(codes_x).to(tl.float32)[:, None] * covered
        acc = fp4_dot(acc, x, w, scale_x.to(tl.float16), scale_w.to(tl.float16))
    return acc


@triton.jit
def dot_scaled_loop(
    a: tl.tensor, b: tl.tensor, stride_a: tl.tensor, stride_b: tl.tensor, m0: tl.tensor,
    n0: tl.tensor, M: tl.tensor, N: tl.tensor, k_start: tl.tensor, k_stop: tl.tensor,
    blocks_a: tl.tensor, row_stride_a: tl.tensor, k_stride_a: tl.tensor,
    blocks_b: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:
    """MX on the matrix unit, for operands of one type whose scales are contiguous along K."""
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k0 in tl.range(k_start, k_stop, BLOCK_K, num_stages=STAGES):
        w = LOAD_B(b, stride_b, n0, k0, N, k_stop, ROWS=BLOCK_N, COLUMNS=BLOCK_K)
        codes_w = load_codes(blocks_b, row_stride_b, n0, k0, N, k_stop, BLOCK_N, BLOCK_K)
        x = LOAD_A(a, stride_a, m0, k0, M, k_stop, ROWS=BLOCK_M, COLUMNS=BLOCK_K)
        codes_x = CODES_A(blocks_a, row_stride_a, m0, k0, M, k_stop, BLOCK_M, BLOCK_K)
        acc = MX_DOT(acc, x, w, codes_x, codes_w)
    return acc
# fmt: on
