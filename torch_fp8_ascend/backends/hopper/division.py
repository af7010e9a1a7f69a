"""Division by FMA. Hopper has no divider.

Its div_rn takes these same steps, but finds the reciprocal and branches for every element, which
leaves a cast short of the memory's speed.
"""

import triton
import triton.language as tl


@triton.jit
def _newton(x: tl.tensor, y: tl.tensor, quotient: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """One Newton step on an estimate of x / y. The signs are arranged to keep a -0."""
    return tl.fma(tl.fma(quotient, y, x * -1.0), reciprocal * -1.0, quotient)


@triton.jit
def _corrected(x: tl.tensor, y: tl.tensor, quotient: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    better = _newton(x, y, quotient, reciprocal)
    return tl.where(tl.abs(better) < float("inf"), better, quotient)


@triton.jit
def _shifted(x: tl.tensor, scale: tl.tensor) -> tuple[tl.tensor, ...]:
    """A power of two keeps the reciprocal and the remainder among the normal numbers."""
    size = tl.abs(scale)
    shift = tl.where(size < 2.0**-60, 2.0**90, tl.where(size > 2.0**100, 2.0**-60, 1.0))
    return x * shift, scale * shift, tl.div_rn(1.0, scale * shift)


@triton.jit
def divide_by_scale(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Correctly rounded."""
    x, scale, reciprocal = _shifted(x, scale)
    return _corrected(x, scale, x * reciprocal, reciprocal)


@triton.jit
def divide_by_amax_scale(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Correctly rounded. No quotient overflows, so only the scale needs a test for infinity."""
    x, scale, reciprocal = _shifted(x, scale)
    return _newton(x, tl.where(reciprocal == 0, 0.0, scale), x * reciprocal, reciprocal)


@triton.jit
def divide_by_block(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """It may misround the last bit."""
    return _corrected(x, y, x / y, 1.0 / y)


@triton.jit
def divide_by_large(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Likewise, for a sigmoid's y >= 1. Unlike a reciprocal, a root has no range checks."""
    root = tl.rsqrt(y)
    return _corrected(x, y, x * (root * root), root * root)


BY_DIVISOR = {
    "amax": divide_by_amax_scale,
    "scale": divide_by_scale,
    "large": divide_by_large,
    "any": divide_by_block,
}
