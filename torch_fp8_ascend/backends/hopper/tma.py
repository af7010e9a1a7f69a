"""Loads and stores through tensor descriptors, which the tensor memory accelerator (TMA) serves.

A descriptor knows its own stride and cannot be moved. So the `stride` that goes with one holds the
row at which the matrix starts, and a stack is read as one tall matrix.
"""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_fp8_ascend.kernels.gemm.epilogues import store
from torch_fp8_ascend.scaling.sizes import outer_stride


def descriptor(data: torch.Tensor, block: tuple[int, int]) -> TensorDescriptor:
    shape = [data.shape[:-1].numel(), data.shape[-1]]
    return TensorDescriptor(data, shape, [outer_stride(data), 1], list(block))


@triton.jit
def seek_row(operand: tl.tensor, stride: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return operand, row


# fmt: off
@triton.jit
def load_by_tma(
    operand: tl.tensor, stride: tl.tensor, row0: tl.tensor, k0: tl.tensor, rows: tl.tensor,
    K: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:
    return operand.load([tl.cast(stride, tl.int32) + row0, k0])


@triton.jit
def store_by_tma(
    acc: tl.tensor, acc2: tl.tensor, scale_result: tl.tensor, out: tl.tensor, out2: tl.tensor,
    stride_out: tl.tensor, m0: tl.tensor, n0: tl.tensor, M: tl.tensor, N: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, LIMIT: tl.constexpr,
) -> None:
    """A store passes through shared memory, where the operands may leave room for half a tile."""
    if isinstance(out, tl.tensor):  # a tail has a pointer
        store(acc, acc2, scale_result, out, out2, stride_out, m0, n0, M, N,
              BLOCK_M=BLOCK_M, BLOCK_N=BLOCK_N, LIMIT=LIMIT)
    elif out.block_shape[0] < BLOCK_M:
        top, bottom = acc.to(out.dtype).reshape(2, BLOCK_M // 2, BLOCK_N).permute(1, 2, 0).split()
        out.store([m0, n0], top)
        out.store([m0 + BLOCK_M // 2, n0], bottom)
    elif out.block_shape[1] < BLOCK_N:
        left, right = acc.to(out.dtype).reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).split()
        out.store([m0, n0], left)
        out.store([m0, n0 + BLOCK_N // 2], right)
    else:
        out.store([m0, n0], acc.to(out.dtype))
# fmt: on
