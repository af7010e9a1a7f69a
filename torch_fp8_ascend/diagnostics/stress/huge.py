"""Operands and outputs of more than 2^31 elements are right.

Each repeats a small case, so the device can hold every element to the small case's bounds.
"""

import functools
import math
from dataclasses import replace

import torch

from torch_fp8_ascend.diagnostics.stress.common import (
    Counts,
    Part,
    Run,
    Variant,
    draw,
    on_our_kernels,
)
from torch_fp8_ascend.testing.buffers import Style, raw
from torch_fp8_ascend.testing.conversions import Conversions
from torch_fp8_ascend.testing.formats import Expected, WrongResult
from torch_fp8_ascend.testing.gemms import Gemms

# Whole blocks of 128, times 3: an offset that wraps at a power of two lands on other data.
_PERIOD = 384
_CHUNK = 2**27  # the elements compared at a time


def parts(counts: Counts) -> list[Part]:
    period, few, k, odd_k = _PERIOD, 13, 1040, 1037
    columns, blocks = Style("columns"), ("1x128", "128x128")
    times = counts.elements // (_PERIOD * odd_k) + 2
    side = math.isqrt(counts.elements) // _PERIOD + 2
    down, across = {0: (0, times), 2: (0, times)}, {1: (1, times), 3: (1, times)}
    cases: list[tuple[Variant, dict[int, tuple[int, int]]]] = [
        (Gemms(period, 48, k), down),
        (Gemms(period, few, odd_k, blocks), down),
        (Gemms(period, few, k, styles=(columns, Style())), down),
        (Gemms(few, period, k, fast=True), across),
        (Gemms(period, period, 48), {i: (i % 2, side) for i in range(4)}),
        (Gemms(few, period, k, form="stack", groups=1), dict.fromkeys(range(4), (0, times))),
        *(
            (Conversions(op, recipe, period, k), {0: (0, times)})
            for op, recipe in (
                *(("quantize", x) for x in ("tensorwise", "rowwise", "1x128", "128x128", "1x32")),
                ("quantize_with_transpose", "rowwise"),
            )
        ),
        *(
            (Conversions("dequantize", recipe, period, k), dict.fromkeys(range(2), (0, times)))
            for recipe in ("rowwise", "1x128")
        ),
    ]
    return [functools.partial(_check, *case) for case in cases]


def _check(variant: Variant, repeats: dict[int, tuple[int, int]], run: Run) -> int:
    """`repeats` gives, by an argument's place, the dimension that is repeated and how often."""
    case = draw(variant, run, coarse=True).on(run.device, guards=False)
    args = (_repeated(x, *repeats[i]) if i in repeats else x for i, x in enumerate(case.args))
    case = replace(case, args=tuple(args))
    run.doing = f"{variant} on {case}"
    with on_our_kernels():
        results = case()
    if max(x.numel() for x in (*case.tensors, *results)) <= run.counts.elements:
        raise WrongResult(f"no tensor has more than {run.counts.elements} elements")
    for result, bounds in zip(results, case.right, strict=True):
        _check_periods(result, bounds)
    return 1


def _repeated(tensor: torch.Tensor, dim: int, times: int) -> torch.Tensor:
    """The dimension that is contiguous stays so."""
    if tensor.dim() > 1 and tensor.stride(-2) < tensor.stride(-1):
        last = tensor.dim() - 1
        return _repeated(tensor.mT, {last: last - 1, last - 1: last}.get(dim, dim), times).mT
    counts = [times if index == dim else 1 for index in range(tensor.dim())]
    return raw(tensor).repeat(counts).view(tensor.dtype)


def _check_periods(result: torch.Tensor, bounds: Expected) -> None:
    # The bounds are values of the result's type. Those of one byte are exact, so bytes compare.
    low, high = (
        raw(torch.from_numpy(end).to(bounds.dtype)).flatten(0, -2).to(result.device)[:, None]
        for end in bounds.ends()
    )
    matrix, (rows, _, columns) = raw(result).flatten(0, -2), low.shape
    periods = matrix.view(len(matrix) // rows, rows, -1, columns)
    dim = 0 if len(periods) > 1 else 2
    step = max(1, _CHUNK * periods.shape[dim] // periods.numel())
    for index, chunk in enumerate(periods.split(step, dim)):
        if not ((low <= chunk) & (chunk <= high)).all():
            where = f"row {index * step * rows}" if dim == 0 else f"column {index * step * columns}"
            raise WrongResult(f"a result of {tuple(result.shape)} is wrong at or after {where}")
