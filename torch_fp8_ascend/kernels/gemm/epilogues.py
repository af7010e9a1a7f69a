"""Each takes a tile's accumulator, scaled and with its bias, and writes the outputs.

`acc2` is the same for a second weight, and `out2` is a further output. Both may be None. An
epilogue may reduce along N, over its tile's columns. Past M and N, a tile may hold anything.
"""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import downcast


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
# fmt: on
