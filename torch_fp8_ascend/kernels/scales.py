"""Finding, loading and applying scales. Inductor's templates splice these in as well."""

import triton
import triton.language as tl


@triton.jit
def load_scale(
    scale: tl.tensor, index: tl.tensor, count: tl.tensor, RECIPE: tl.constexpr, SPREAD: tl.constexpr
) -> tl.tensor:
    """The scales of some rows or columns of a block, ready to broadcast along axis SPREAD."""
    if RECIPE == "rowwise":
        value = tl.expand_dims(tl.load(scale + index, index < count, 1.0), SPREAD)
    else:
        value = tl.load(scale)
    return value


@triton.jit
def magnitude_bits(x: tl.tensor) -> tl.tensor:
    """|x| as integers. They order as the values do, with NaN on top, where tl.max would drop it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def largest_partial(partials: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """The maximum of what each program of an earlier kernel found, as a [1, 1] block."""
    index = tl.arange(0, BLOCK)[None, :]
    return tl.max(tl.load(partials + index, index < count, 0), 1, keep_dims=True)


@triton.jit
def saturate(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """What Ascend's FP8 cast does on overflow is unknown, so it never sees one.

    Propagating NaN keeps it visible, and needs less UB there than dropping it.
    """
    return tl.clamp(x, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _newton(x: tl.tensor, y: tl.tensor, quotient: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    """One Newton step on an estimate of x / y. The signs are arranged to keep a -0."""
    return tl.fma(tl.fma(quotient, y, x * -1.0), reciprocal * -1.0, quotient)


@triton.jit
def _corrected(x: tl.tensor, y: tl.tensor, quotient: tl.tensor, reciprocal: tl.tensor) -> tl.tensor:
    better = _newton(x, y, quotient, reciprocal)
    return tl.where(tl.abs(better) < float("inf"), better, quotient)


@triton.jit
def divide_by_scale(
    x: tl.tensor, scale: tl.tensor, BY_FMA: tl.constexpr, FROM_AMAX: tl.constexpr = False
) -> tl.tensor:
    """x / scale, correctly rounded, for a scale that many elements share.

    Hopper has no divider. Its div_rn takes these same steps, but finds the reciprocal and branches
    for every element, which leaves a cast short of the memory's speed.
    """
    if BY_FMA:
        # A power of two keeps the reciprocal and the remainder among the normal numbers.
        size = tl.abs(scale)
        shift = tl.where(size < 2.0**-60, 2.0**90, tl.where(size > 2.0**100, 2.0**-60, 1.0))
        x = x * shift
        scale = scale * shift
        reciprocal = tl.div_rn(1.0, scale)
        if FROM_AMAX:  # no quotient overflows, so only the scale needs a test for infinity
            quotient = _newton(x, tl.where(reciprocal == 0, 0.0, scale), x * reciprocal, reciprocal)
        else:
            quotient = _corrected(x, scale, x * reciprocal, reciprocal)
    else:
        quotient = tl.div_rn(x, scale)
    return quotient


@triton.jit
def divide(x: tl.tensor, y: tl.tensor, BY_FMA: tl.constexpr) -> tl.tensor:
    """x / y of two blocks, as in an activation. BY_FMA may misround the last bit."""
    if BY_FMA:
        quotient = _corrected(x, y, x / y, 1.0 / y)
    else:
        quotient = tl.div_rn(x, y)
    return quotient


@triton.jit
def divide_by_large(x: tl.tensor, y: tl.tensor, BY_FMA: tl.constexpr) -> tl.tensor:
    """As `divide`, for a sigmoid's y >= 1. Unlike a reciprocal, a root has no range checks."""
    if BY_FMA:
        root = tl.rsqrt(y)
        quotient = _corrected(x, y, x * (root * root), root * root)
    else:
        quotient = tl.div_rn(x, y)
    return quotient
