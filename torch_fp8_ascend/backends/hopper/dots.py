"""A dot that promotes wgmma's narrow accumulator to fp32, and parts for swapped operands."""

import triton
import triton.language as tl

from torch_fp8_ascend.backends.hopper.slots import INNER_RESCALE
from torch_fp8_ascend.kernels.gemm.dots import upcast


@triton.jit
def promoting_dot(acc: tl.tensor, x: tl.tensor, w: tl.tensor) -> tl.tensor:
    # Triton's own promotion waits for each of its matrix instructions in turn.
    if x.shape[1] == 128:
        acc += tl.dot(x, tl.trans(w))
    else:
        acc = tl.dot(x, tl.trans(w), acc, max_num_imprecise_acc=128)
    return acc


@triton.jit
def swapped_upcast_dot(acc: tl.tensor, w: tl.tensor, x: tl.tensor) -> tl.tensor:
    left, right = upcast(x, w)
    return tl.dot(right, tl.trans(left), acc)


@triton.jit
def swapped_rescale(product: tl.tensor, scale_b: tl.tensor, scale_a: tl.tensor) -> tl.tensor:
    return INNER_RESCALE(product, scale_a, scale_b)
