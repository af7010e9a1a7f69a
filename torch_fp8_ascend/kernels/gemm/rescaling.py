"""product * scale_a * scale_b, for one block along K. A weight-only GEMM has no `scale_a`."""

import triton
import triton.language as tl

from torch_fp8_ascend.kernels.codecs import e8m0_halves


@triton.jit
def by_fp32(product: tl.tensor, scale_a: tl.tensor, scale_b: tl.tensor) -> tl.tensor:
    return product * (scale_b if scale_a is None else scale_a * scale_b)


@triton.jit
def by_e8m0(
    product: tl.tensor, scale_a: tl.tensor, scale_b: tl.tensor, UPCAST: tl.constexpr = False
) -> tl.tensor:
    """Neither an operand times its scale nor the two scales' product need fit in a float.

    Taken in halves, each step stays between the product and its scaled value.
    """
    upper_b, lower_b = e8m0_halves(scale_b)
    if scale_a is None:
        scaled = product * upper_b * lower_b
    else:
        upper_a, lower_a = e8m0_halves(scale_a)
        halfway = product * lower_b * upper_a  # a NaN is in the upper half, which must be kept
        if UPCAST:  # beside an upcast, Ascend cannot compile an outer product
            lower_a = tl.where(halfway == 0.0, 1.0, lower_a)
        scaled = halfway * (lower_a * upper_b)
    return scaled


@triton.jit
def by_e8m0_upcast(product: tl.tensor, scale_a: tl.tensor, scale_b: tl.tensor) -> tl.tensor:
    return by_e8m0(product, scale_a, scale_b, UPCAST=True)
