"""What a tile costs: the cycles that its core takes for each element of K.

The rates come from the bounds of `make ascend-speed`, which fails if they stray from those.
"""

from torch_fp8_ascend.kernels.config import Multiply
from torch_fp8_ascend.scaling.describe import Gemm

_L2_BYTES, _FP8_PRODUCTS = 100, 8192  # a cycle
# The vector cores' cycles for each element of a tile, by the span of K that shares a scale.
_RESCALING = {0: 0, 16: 0, 32: 1 / 700, 128: 1 / 8192}
HBM_BYTES = 890  # a cycle, for a whole 950
# The vector cores' cycles for each element of K, to normalise and quantise 16 rows; by the span.
PROLOGUE = {0: 5.1, 128: 5.1, 32: 7.0}
TWO_MX_LOOPS = 1.35  # L1 cannot double the buffers of both
LAUNCH = 8000  # each is assumed to take 5 microseconds to start
GATHERED = 25  # `dot_scaled` takes this much longer if B must be transposed, byte by byte
SUMMED_IN_L0C = 2  # not slower, but some compilers get it wrong, so `tune` must choose it


def tile_cost(gemm: Gemm, multiply: Multiply, m: int, n: int) -> tuple[float]:
    """The slowest of loading, the cube and the vector cores."""
    (row_a, row_b), is_native = _row_costs(gemm, multiply), multiply in ("fp8", "dot_scaled")
    loading = (m * gemm.a.dtype.itemsize + n) / _L2_BYTES
    cube = m * n / _FP8_PRODUCTS * (1 if is_native else 2)
    # After an upcast, rescaling no longer overlaps the cube's work.
    rescaling = 0 if multiply == "dot_scaled" else _RESCALING[gemm.span]
    rescaling = rescaling if is_native or gemm.span != 128 else 1 / 3000
    return (max(loading, cube, m * row_a + n * row_b + m * n * rescaling),)


def _row_costs(gemm: Gemm, multiply: Multiply) -> tuple[float, float]:
    """The vector cores' cycles for each row of A, and of B."""
    weight_only = gemm.a.dtype.itemsize == 2
    if multiply == "emulated" and weight_only:
        return (0.002, 0.05)
    if multiply == "emulated":
        return (0.12, 0.12) if gemm.span else (0.033, 0.033)
    if multiply == "upcast":
        return (0.002 if weight_only else 0.026, 0.026)
    return (0.006, 0.006) if multiply == "fp8" and gemm.span == 32 else (0, 0)


def decoding_cost(m: int, n: int) -> tuple[float]:
    """For a weight-only tile whose sums stay in L0C. The decoded weight passes through L2."""
    return (max((2 * m + 3 * n) / _L2_BYTES, 2 * m * n / _FP8_PRODUCTS, 0.06 * n),)


def wide_cost(m: int, n: int) -> tuple[float]:
    """For operands that are 16-bit in memory."""
    return (2 * max((m + n) / _L2_BYTES, m * n / _FP8_PRODUCTS),)


def unpacking_cost(gemm: Gemm, cores: int) -> float:
    """Of the launches around a 16-bit GEMM."""
    rows = [gemm.n] if gemm.a.dtype.itemsize == 2 else [gemm.m, gemm.n]
    launches = len(rows) + bool(gemm.span)
    return sum(rows) * (0.08 if gemm.span else 0.04) / cores + launches * LAUNCH / gemm.k
