"""The epilogues of a mixture's two GEMMs. They round wherever eager ops would."""

import torch
import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import unchanged
from torch_fp8_ascend.kernels.gemm.epilogues import store
from torch_fp8_ascend.kernels.gemm.scales import load_row_scales
from torch_fp8_ascend.kernels.quantize.formula import largest_magnitude, scale_for, to_fp8
from torch_fp8_ascend.kernels.slots import ACTIVATION, DIVIDE, ROUND, STORE


# fmt: off
@triton.jit
def gate(
    acc: tl.tensor, acc2: tl.tensor, scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor,
    stride_out: tl.tensor, m0: tl.tensor, n0: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    gated = ROUND(ROUND(ACTIVATION(ROUND(acc))) * ROUND(acc2))
    STORE(gated, None, scale_result, out, out2, stride_out, m0, n0, M, N,
          BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, LIMIT=LIMIT)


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
    """`out2` takes the 1x128 scales, as `quantize` gives them. A tile is one block wide."""
    tl.static_assert(BLOCK_N == 128)
    m, n = m0 + tl.arange(0, BLOCK_M)[:, None], n0 + tl.arange(0, BLOCK_N)[None, :]
    acc = tl.where(n < N, acc, 0.0)  # keeping the unmasked tile too would overflow UB
    scale = scale_for(largest_magnitude(acc), LIMIT=LIMIT)[:, None]
    tl.store(out + m * stride_out + n, to_fp8(acc, scale, out, LIMIT=LIMIT), (m < M) & (n < N))
    tl.store(out2 + (m * tl.cdiv(stride_out, 128) + n0 // 128), scale, m < M)
# fmt: on


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1.0 + tl.exp(x * -1.0))


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * 0.5 * (1.0 + tl.erf(x * 0.7071067811865476))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    """(1 + tanh(z)) / 2 is sigmoid(2z)."""
    return x / (1.0 + tl.exp((x + x * x * x * 0.044715) * -1.5957691216057308))


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def round_to_bf16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def round_to_fp16(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float16).to(tl.float32)


ACTIVATIONS = {"silu": silu, "gelu": gelu, "gelu_tanh": gelu_tanh, "relu": relu}
ROUNDINGS = {torch.bfloat16: round_to_bf16, torch.float16: round_to_fp16, torch.float32: unchanged}
