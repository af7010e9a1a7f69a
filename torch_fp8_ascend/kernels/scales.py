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
def divide(x: tl.tensor, y: tl.tensor, AVOID_ZEROS: tl.constexpr) -> tl.tensor:
    """x / y, correctly rounded.

    On Hopper a numerator of 0, as in padding or after a ReLU, sends its whole warp down a slow
    path. The stand-in is small enough that its quotient is finite whenever y is not 0.
    """
    if AVOID_ZEROS:
        quotient = tl.div_rn(tl.where(x == 0, 2.0**-24, x), y)
        quotient = tl.where(x == 0, x * quotient, quotient)
    else:
        quotient = tl.div_rn(x, y)
    return quotient
