"""Dots that promote wgmma's narrow accumulator to fp32, and that compute the transposed tile."""

from typing import Any

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.gemm.dots import upcast

INNER_DOT: Any = None  # a slot


@triton.jit
def promoting_dot(acc: tl.tensor, x: tl.tensor, w: tl.tensor) -> tl.tensor:
    # Triton's own promotion waits for each of its matrix instructions in turn.
    if x.shape[1] == 128:
        acc += tl.dot(x, tl.trans(w))
    else:
        acc = tl.dot(x, tl.trans(w), acc, max_num_imprecise_acc=128)
    return acc


@triton.jit
def swapped_dot(acc: tl.tensor, x: tl.tensor, w: tl.tensor) -> tl.tensor:
    return tl.trans(INNER_DOT(tl.trans(acc), w, x))


@triton.jit
def swapped_upcast_dot(acc: tl.tensor, x: tl.tensor, w: tl.tensor) -> tl.tensor:
    left, right = upcast(x, w)
    return tl.trans(tl.dot(right, tl.trans(left), tl.trans(acc)))
