"""The GEMMs that unpack their operands first, on either chip, and the 950's native MX."""

import functools
import random
from unittest import mock

import torch

from tests import epilogues, forms
from tests.ascend_compile.capture import job_for
from tests.ascend_compile.launching import TARGET, choosing, launches_of
from tests.inputs import BF16, FP32, MX, block_call, grouped_call, matrix, randn
from torch_fp8_ascend.runtime import paths


def unpacked_jobs():
    for gemms in forms.UNPACKED[TARGET.name.split()[-1]]:
        case = gemms.draw(random.Random(0), "coarse").on("npu")
        with choosing(0) as offered, mock.patch("npu_double.kernels.exact_run"):
            launches = launches_of(case)
        assert offered[0].unpacks
        for launch in launches:
            name = f"unpacked {forms.label(gemms)}, {launch.kernel.__name__}"
            yield job_for(launch, name) | {"bytes": TARGET.fp8 == "emulated"}


def dot_scaled_jobs():
    """Only a weight that lies as (K, N) reaches L1 with no detour."""
    a, by_row, *scales = block_call(1, (40, 48, 1088), MX, "pairs")
    by_k, bias = matrix("mn_major", 48, 1088, a.dtype).t(), randn(48)
    grouped = grouped_call(1, "m", (7, 41), (48, 48, 576), MX, "pairs")

    def fullest(call, x):
        return epilogues.FUSED["as much as fits"](torch._scaled_mm(*call), x)

    def at(indices, name, native, *call, **options):
        for index in indices:
            with choosing(index, scaled_dot=True) as offered:
                launch = launches_of(*call, **options)[0]
            tile = offered[index]
            yield job_for(launch, f"dot_scaled {name}, {tile}{tile.suffix}", native)

    mm, wide = torch._scaled_mm, (a, by_k, *scales, bias, None, FP32)
    yield from at((0, 1, 2, 4, -1), "(K, N)", True, mm, a, by_k, *scales, bias, None, BF16)
    yield from at([3], "(K, N), fp32 out", True, mm, *wide)
    with mock.patch.object(paths, "plan_gemm", functools.partial(paths.plan_gemm, for_tuning=True)):
        yield from at(range(4), "(N, K)", False, mm, a, by_row, *scales, bias, None, FP32)
        yield from at([-1], "grouped", False, torch._scaled_grouped_mm, *grouped)
    fused = fullest, wide, epilogues.operands(40, 48)
    yield from at([2, -1], "template + as much as fits", True, *fused, compile={})
