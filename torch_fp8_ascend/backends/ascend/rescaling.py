"""MX scales for a 950, which works out an outer product's factors anew for each row."""

import triton
import triton.language as tl


@triton.jit
def by_e8m0_lean(product: tl.tensor, scale_a: tl.tensor, scale_b: tl.tensor) -> tl.tensor:
    """As `by_e8m0`, with NaN and the odd bit kept out of the outer product."""
    rest_a, half_a = _split_e8m0(scale_a)
    rest_b, half_b = _split_e8m0(scale_b)
    return product * rest_b * rest_a * (half_a * half_b)


@triton.jit
def _split_e8m0(codes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two factors of 2**(code - 127). A right shift would take a pass over UB of its own."""
    half = ((codes + 126) << 22) & 0x7F800000
    rest = ((codes + 129) << 22) & 0x7F800000
    rest = tl.where(codes == 255, float("nan"), rest.to(tl.float32, bitcast=True))
    return rest, half.to(tl.float32, bitcast=True)
