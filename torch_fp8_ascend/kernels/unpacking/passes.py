"""Unpacks an operand into 16 bits once, so that no tile of the GEMM has to decode or scale it."""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.gemm.dense import scaled_mm_kernel
from torch_fp8_ascend.kernels.quantize.formula import magnitude_bits
from torch_fp8_ascend.kernels.quantize.rows import store_rows
from torch_fp8_ascend.kernels.slots import ANY_RAISED, BLOCK_SCALE_A, DECODE_A, LOAD_A, SPAN_SCALES


# fmt: off
@triton.jit(do_not_specialize=["M", "k_stride"])
def unpack_kernel(
    x: tl.tensor, stride: tl.tensor, blocks: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor,
    out: tl.tensor, flags: tl.tensor, M: tl.tensor, K: tl.tensor,
    ROWS: tl.constexpr, BLOCK_K: tl.constexpr, SPAN: tl.constexpr,
) -> None:
    """Folds any block scales in. A program raises its flag if one of them was out of range."""
    across, unsafe = tl.cdiv(K, BLOCK_K), tl.zeros((ROWS * BLOCK_K // SPAN,), tl.int32)
    for tile in range(tl.program_id(0), tl.cdiv(M, ROWS) * across, tl.num_programs(0)):
        m0, k0 = tile // across * ROWS, tile % across * BLOCK_K
        values = DECODE_A(LOAD_A(x, stride, m0, k0, M, K, ROWS=ROWS, COLUMNS=BLOCK_K))
        if blocks is not None:
            scales = SPAN_SCALES(blocks, row_stride, k_stride, m0, k0, M, K,
                                 ROWS=ROWS, BLOCK_K=BLOCK_K, SPAN=SPAN)
            spans = tl.reshape(values.to(tl.float32), [ROWS * BLOCK_K // SPAN, SPAN])
            unsafe = tl.maximum(unsafe, _out_of_range(scales, tl.max(magnitude_bits(spans), 1)))
            values = tl.reshape(spans * scales[:, None], [ROWS, BLOCK_K])
        elif out.dtype.element_ty == tl.bfloat16:  # Triton's direct cast can lose infinities
            values = values.to(tl.float32)
        m, k = m0 + tl.arange(0, ROWS), k0 + tl.arange(0, BLOCK_K)
        store_rows(out, values.to(out.dtype.element_ty), m, k, M, K)
    if blocks is not None:
        tl.store(flags + tl.program_id(0), tl.max(unsafe))


@triton.jit
def span_scales(
    blocks: tl.tensor, row_stride: tl.tensor, k_stride: tl.tensor, m0: tl.tensor, k0: tl.tensor,
    M: tl.tensor, K: tl.tensor, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, SPAN: tl.constexpr,
) -> tl.tensor:
    """A tile's scales in fp32, row after row. e8m0's two ends come out as 0 and infinity."""
    bits = tl.zeros((ROWS, BLOCK_K // SPAN), tl.int32)
    inside = (m0 + tl.arange(0, ROWS) < M).to(tl.int32)  # swizzled scales pad with anything
    for part in tl.static_range(BLOCK_K // SPAN):
        block = tl.minimum(k0 + part * SPAN, K - 1) // SPAN  # never the padding
        found = BLOCK_SCALE_A(blocks, row_stride, k_stride, m0, M, block, ROWS=ROWS)
        found = found.to(tl.int32) << 23 if SPAN == 32 else found.to(tl.int32, bitcast=True)
        column = (tl.arange(0, BLOCK_K // SPAN) == part).to(tl.int32)
        bits += (found * inside)[:, None] * column[None, :]
    return tl.reshape(bits, [ROWS * BLOCK_K // SPAN]).to(tl.float32, bitcast=True)


@triton.jit
def _out_of_range(scales: tl.tensor, amax_bits: tl.tensor) -> tl.tensor:
    """Positive where a scale is below 2**-110, or 2**44 and above.

    Between those, any FP8 value stays normal in bf16, and no block's products overflow. A block of
    zeros is common and has the least scale, but loses nothing.
    """
    exponent = magnitude_bits(scales) >> 23
    return tl.maximum(tl.minimum(127 - 110 - exponent, amax_bits), exponent - (127 + 43))


@triton.jit(do_not_specialize=["M", "k_stride_a"])
def redo_kernel(
    flags_a: tl.tensor, flags_b: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor,
    a: tl.tensor, stride_a: tl.tensor, scale_a: tl.tensor, blocks_a: tl.tensor,
    b: tl.tensor, stride_b: tl.tensor, scale_b: tl.tensor, blocks_b: tl.tensor, bias: tl.tensor,
    b2: tl.tensor, scale_b2: tl.tensor, blocks_b2: tl.tensor, bias2: tl.tensor,
    row_stride_a: tl.tensor, k_stride_a: tl.tensor, row_stride_b: tl.tensor, k_stride_b: tl.tensor,
    scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor, stride_out: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, STAGES: tl.constexpr,
    LIMIT: tl.constexpr, LONG_OFFSETS: tl.constexpr, GROUP_M: tl.constexpr,
    SPLIT_K: tl.constexpr, BALANCED: tl.constexpr, FLAGS: tl.constexpr,
) -> None:
    """The GEMM on the packed operands if a flag is up, and else on no rows: the host never asks."""
    raised = ANY_RAISED(flags_a, flags_b, FLAGS=FLAGS)
    scaled_mm_kernel(tl.where(raised > 0, M, 0), N, K, a, stride_a, scale_a, blocks_a,
                     b, stride_b, scale_b, blocks_b, bias, b2, scale_b2, blocks_b2, bias2,
                     row_stride_a, k_stride_a, row_stride_b, k_stride_b,
                     scale_result, out, out2, stride_out, BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N,
                     BLOCK_K=BLOCK_K, STAGES=STAGES, LIMIT=LIMIT, LONG_OFFSETS=LONG_OFFSETS,
                     GROUP_M=GROUP_M, SPLIT_K=SPLIT_K, BALANCED=BALANCED)
# fmt: on


@triton.jit
def any_raised_in_turn(flags_a: tl.tensor, flags_b: tl.tensor, FLAGS: tl.constexpr) -> tl.tensor:
    """With scalar loads, which a cube core can make for itself."""
    raised = 0
    for index in range(FLAGS):
        raised |= tl.load(flags_a + index) | tl.load(flags_b + index)
    return raised


@triton.jit
def any_raised_at_once(flags_a: tl.tensor, flags_b: tl.tensor, FLAGS: tl.constexpr) -> tl.tensor:
    raised = tl.zeros((1024,), tl.int32)
    for first in tl.static_range(0, FLAGS, 1024):
        index = first + tl.arange(0, 1024)
        raised |= tl.load(flags_a + index, index < FLAGS, 0)
        raised |= tl.load(flags_b + index, index < FLAGS, 0)
    return tl.max(raised)
