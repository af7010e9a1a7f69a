"""Each takes a tile's accumulator, scaled and with its bias, and writes the outputs.

`acc2` is the same for a second weight, and `out2` is a further output. Both may be None. An
epilogue may reduce along N, over its tile's columns. Past M and N, a tile may hold anything.
"""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import downcast
from torch_fp8_ascend.kernels.gemm.scales import load_row_scales
from torch_fp8_ascend.kernels.quantize.formula import quantize_tile
from torch_fp8_ascend.kernels.slots import DIVIDE


# fmt: off
@triton.jit
def store(
    acc: tl.tensor, acc2: tl.tensor, scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor,
    stride_out: tl.tensor, m0: tl.tensor, n0: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    if scale_result is not None:
        acc = acc * tl.load(scale_result)
    m, n = m0 + tl.arange(0, BLOCK_M), n0 + tl.arange(0, BLOCK_N)
    mask = (m[:, None] < M) & (n[None, :] < N)
    tl.store(out + m[:, None] * stride_out + n[None, :], downcast(acc, out, LIMIT=LIMIT), mask)


@triton.jit
def store_partial(
    acc: tl.tensor, acc2: tl.tensor, scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor,
    stride_out: tl.tensor, m0: tl.tensor, n0: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    """For split-K, where `out` has an fp32 matrix for each split."""
    store(acc, None, None, out + tl.program_id(1) * M * stride_out, None, stride_out, m0, n0, M, N,
          BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, LIMIT=None)


@triton.jit
def store_weighted(
    acc: tl.tensor, acc2: tl.tensor, scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor,
    stride_out: tl.tensor, m0: tl.tensor, n0: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    """`scale_result` has a factor for each row."""
    acc *= load_row_scales(scale_result, m0, M, ROWS=BLOCK_M)[:, None]
    store(acc, None, None, out, None, stride_out, m0, n0, M, N,
          BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, LIMIT=LIMIT)


@triton.jit
def store_cast(
    acc: tl.tensor, acc2: tl.tensor, scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor,
    stride_out: tl.tensor, m0: tl.tensor, n0: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    """`scale_result` is the static scale of an FP8 output, so it divides."""
    scale = tl.load(scale_result) + tl.zeros((1, 1), tl.float32)
    store(DIVIDE(acc, scale), None, None, out, None, stride_out, m0, n0, M, N,
          BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, LIMIT=LIMIT)


@triton.jit
def store_quantized(
    acc: tl.tensor, acc2: tl.tensor, scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor,
    stride_out: tl.tensor, m0: tl.tensor, n0: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    """`out2` takes the scales as `quantize` gives them: 1x128 in fp32, or MX pairs in bytes."""
    SPAN: tl.constexpr = 32 if out2.dtype.element_ty == tl.uint8 else 128
    m, n = m0 + tl.arange(0, BLOCK_M)[:, None], n0 + tl.arange(0, BLOCK_N)[None, :]
    data, scales = quantize_tile(tl.where(n < N, acc, 0.0), out, SPAN=SPAN, LIMIT=LIMIT)
    tl.store(out + m * stride_out + n, data, (m < M) & (n < N))
    spans = 2 * tl.cdiv(stride_out, 64) if SPAN == 32 else tl.cdiv(stride_out, 128)
    span = n0 // SPAN + tl.arange(0, BLOCK_N // SPAN)[None, :]
    tl.store(out2 + m * spans + span, scales, (m < M) & (span < spans.to(tl.int32)))
# fmt: on
