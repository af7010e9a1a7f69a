"""Calls for the forms of GEMM that only Ascend's tables offer, and their checks on any device."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import torch_fp8_ascend as fp8
from tests.devices import DEVICE, set_target
from tests.inputs import (
    BF16,
    DEEPSEEK,
    E4M3,
    E5M2,
    E8M0,
    FP16,
    FP32,
    MX,
    meaning,
    rng,
    to_device,
)
from torch_fp8_ascend import backends
from torch_fp8_ascend.backends.ascend import tiles_910b
from torch_fp8_ascend.testing import data, oracle
from torch_fp8_ascend.testing.buffers import DENSE, Style
from torch_fp8_ascend.testing.formats import assert_matches, values
from torch_fp8_ascend.testing.gemms import Gemms

_BASE = Gemms(133, 141, 296, bias=FP32, folded=False)
_COLUMNS, _MIXED = Style("columns"), (E5M2, E4M3)
_WEIGHT_ONLY = replace(_BASE, form="weight-only", dtypes=(BF16, E4M3))
_ON_BOTH = (
    replace(_BASE, dtypes=_MIXED, styles=(_COLUMNS, Style(gaps="odd")), out=FP32),
    replace(_BASE, dtypes=_MIXED[::-1], out=E4M3, scale_result=True),
    replace(_BASE, recipes=MX, layouts=("pairs",) * 2, styles=(DENSE, _COLUMNS)),
    replace(_BASE, recipes=MX, layouts=("swizzled",) * 2, dtypes=_MIXED, out=FP32),
    replace(_BASE, recipes=DEEPSEEK, dtypes=_MIXED, fast=True, folded=True),
    replace(_WEIGHT_ONLY, dtypes=(BF16, E5M2)),
    replace(_WEIGHT_ONLY, recipes=("tensorwise", "128x128"), folded=True),
)
UNPACKED = {
    "950": _ON_BOTH,
    "910B": (*_ON_BOTH, replace(_WEIGHT_ONLY, dtypes=(FP16, E4M3), out=FP16)),
}
_NATIVE = replace(_BASE, k=576, recipes=MX, layouts=("pairs",) * 2, styles=(DENSE, _COLUMNS))
_OF_THE_950 = (
    ("256x128x128, no-limit buffers", replace(_BASE, m=261, recipes=DEEPSEEK)),
    ("16x64x512, summed in UB", replace(_NATIVE, m=19, dtypes=(E5M2, E5M2))),
    ("16x128x512, summed in UB", replace(_NATIVE, m=19)),
    ("64x128x512, summed in UB", replace(_NATIVE, m=70, out=FP32)),
    ("128x128x512, summed in UB", replace(_NATIVE, out=FP32)),
    ("128x256x512, summed in UB", _NATIVE),
)


def label(gemms):
    types = (str(x).rpartition(".")[2].removeprefix("float8_") for x in (*gemms.dtypes, gemms.out))
    return " ".join([gemms.recipes[1], *types])


each_form = pytest.mark.parametrize(
    ("chip", "form", "gemms"),
    [
        *((chip, "unpacked", x) for chip, calls in UNPACKED.items() for x in calls),
        *(("950", *x) for x in _OF_THE_950),
    ],
    ids=lambda x: label(x) if isinstance(x, Gemms) else x,
)
# A recipe, the scales of one block of A and of B, and the value that fills A's.
each_extreme = pytest.mark.parametrize(
    "extreme",
    [
        ("1x32", 2.0**-127, 2.0**43, 2.0**-9),
        ("1x32", 2.0**-20, 2.0**127, 448.0),
        ("1x32", 2.0**-110, 2.0**43, 2.0**-9),  # the widest that is folded
        ("1x32", float("nan"), 1.0, 0.0),
        ("1x32", 1.0, float("nan"), 0.0),
        ("1x128", 3e38, 1e-30, 448.0),
    ],
    ids=str,
)


def hold_to(monkeypatch, form):
    """The device offers only this form, and gives the suffix by which a record shows it."""
    target = backends.target_for(torch.empty(0, device=DEVICE).device)

    def only(request, multiply):
        offered = target.tiles(request, multiply)
        return [x for x in offered if f"{x}{x.suffix}".endswith(form)] or offered

    set_target(monkeypatch, tiles=only)
    return form.rpartition(", ")[2]


def preferring_prefill_tile(rank):
    """The 910B's table, in which the nth largest tile costs least even at small sizes."""

    def tiles(request, multiply):
        offered = tiles_910b.tiles(request, multiply)
        tall = sorted([x for x in offered if x.folds] or offered, key=lambda x: (-x.area, -x.m))
        chosen = tall[min(rank, len(tall) - 1)]
        return [replace(x, cost=(-1e6,)) if x is chosen else x for x in offered]

    return tiles


def check(monkeypatch, form, gemms, kinds=("codes", "probe")):
    """The second call replays the first one's launches, on other data."""
    suffix, seed = hold_to(monkeypatch, form), rng()
    for kind in kinds:
        case = gemms.draw(seed, kind).on(DEVICE)
        with fp8.record() as notes:
            case.check(case())
        assert suffix in notes[0].reason


def check_extreme(monkeypatch, recipe, scale_a, scale_b, value):
    """One block of the last row is all that a product sums, so nothing larger hides its error."""
    suffix, span = hold_to(monkeypatch, "unpacked"), int(recipe[2:])
    a, w = np.zeros((130, 256)), np.full((20, 256), 1.75)
    a[-1, -span:] = value * (1 if value > 1 else 7)
    scales = []
    for operand, scale in ((a, scale_a), (w, scale_b)):
        grid = torch.ones(len(operand), 256 // span)
        grid[-1, -1] = scale
        grid = grid.to(E8M0 if span == 32 else FP32)
        true = oracle.per_element(values(grid), recipe, operand.shape)
        scales += [meaning(grid, true)], [3 if span == 32 else 4], []
    a, w = to_device([data.tensor_of(x, y) for x, y in ((a, E4M3), (w, E5M2))])
    call = a, w.t(), *scales, None, FP32, [], True
    with fp8.record() as notes:
        result = torch._scaled_mm_v2(*call)
    assert_matches(result, oracle.scaled_mm_v2(*call))
    assert suffix in notes[0].reason
