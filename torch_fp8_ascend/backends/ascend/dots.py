"""Products that tell Ascend's compiler to pad an operand only along K.

Otherwise a tile with masked rows zero-fills L1 at every step. Those rows are never stored.
"""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.assembly import Function
from torch_fp8_ascend.kernels.gemm.dots import upcast_dot
from torch_fp8_ascend.kernels.slots import PAD_HINT


@triton.jit
def hinted_dot(acc: tl.tensor, x: tl.tensor, w: tl.tensor) -> tl.tensor:
    PAD_HINT(x)
    PAD_HINT(w)
    return tl.dot(x, tl.trans(w), acc)


@triton.jit
def hinted_weight_only_dot(acc: tl.tensor, x: tl.tensor, w: tl.tensor) -> tl.tensor:
    PAD_HINT(x)
    return upcast_dot(acc, x, w)


@triton.jit
def mx_dot_in_ub(
    acc: tl.tensor, x: tl.tensor, w: tl.tensor, codes_x: tl.tensor, codes_w: tl.tensor
) -> tl.tensor:
    """Some compilers start L0C afresh at each MX product, so the vector cores add them up."""
    FORMAT: tl.constexpr = "e5m2" if w.dtype == tl.float8e5 else "e4m3"
    right = tl.trans(w)
    PAD_HINT(x)
    PAD_HINT(right)
    product = tl.dot_scaled(x, codes_x, FORMAT, right, codes_w, FORMAT, tl.zeros_like(acc))
    one = (tl.num_programs(0) > 0).to(tl.float32)  # with a constant, the sum moves back to L0C
    return acc + product * one


@triton.jit
def hint_by_extension(block: tl.tensor) -> None:
    tl.extra.cann.extension.compile_hint(block, "dot_pad_only_k")


@triton.jit
def hint_by_language(block: tl.tensor) -> None:
    tl.compile_hint(block, "dot_pad_only_k")


@triton.jit
def no_hint(block: tl.tensor) -> None:
    pass


def pad_hint() -> Function:
    """Triton-Ascend 3.2.2 moved `compile_hint`, and stock Triton has none."""
    if hasattr(getattr(getattr(tl.extra, "cann", None), "extension", None), "compile_hint"):
        return hint_by_extension
    return hint_by_language if hasattr(tl, "compile_hint") else no_hint
