"""Every kernel stays inside its buffers at ragged sizes.

Each runs among guard bytes, and on buffers that end with their last element, for a memory checker.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torch_fp8_ascend import targets
from torch_fp8_ascend.cli.probe_data import WrongResult
from torch_fp8_ascend.cli.stress import conversions
from torch_fp8_ascend.cli.stress.buffers import Style, guarded_allocations, storage_of
from torch_fp8_ascend.cli.stress.case import (
    Case,
    Counts,
    Part,
    Results,
    Run,
    draw,
    on_our_kernels,
    only,
)
from torch_fp8_ascend.cli.stress.gemms import Gemms
from torch_fp8_ascend.cli.stress.reference import BF16, E4M3, E5M2, FP4, FP32
from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.ops import gemm_check, gemm_execution
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.scaling.describe import describe
from torch_fp8_ascend.targets import paths, trust
from torch_fp8_ascend.targets.settings import settings

_LARGEST_TILE = 128 * 256
_BLOCKS, _MX, _NVFP4 = ("1x128", "128x128"), ("1x32", "1x32"), ("1x16", "1x16")
# Rows of the operands and the output are whole 16 bytes, as tensor descriptors need.
_GEMM = Gemms(only(37), only(88), only(272), bias=BF16)
_LONG = replace(_GEMM, m=only(5), n=only(51), k=only(8208))
_ODD = replace(_GEMM, n=only(83), fast=True)
_IRREGULAR = replace(_ODD, k=only(275), style_a=Style("columns"), style_b=Style(gaps="odd"))
_ON_EVERY_TILE = (
    _GEMM,
    replace(_GEMM, fast=True),
    replace(_GEMM, form="m"),
    replace(_GEMM, form="m", fast=True),
    replace(_GEMM, recipes=_BLOCKS),
    replace(_GEMM, recipes=_BLOCKS, form="k"),
    replace(_GEMM, recipes=_MX, layout="pairs", k=only(320)),
    replace(_GEMM, recipes=_MX, layout="swizzled", form="n"),
    replace(_GEMM, recipes=_NVFP4, layout="swizzled", dtypes=(FP4, FP4), k=only(278)),
    replace(_IRREGULAR, dtypes=(E4M3, E5M2), out=E4M3, extra_scale=True),
    replace(_IRREGULAR, form="stack", out=FP32),
    _ODD,
)
_SPLIT = (_LONG, replace(_LONG, recipes=_BLOCKS), replace(_LONG, m=only(70), fast=True))
_LAYER = replace(_GEMM, form="layer")
_COMPILED = (
    replace(_LAYER, m=only(1)),
    replace(_LAYER, m=only(3)),
    replace(_LAYER, m=only(3), k=only(384), recipes=_BLOCKS),
    replace(_LAYER, m=only(301), n=only(523)),
    replace(_LAYER, m=only(141), recipes=("tensorwise", "tensorwise")),
    replace(_LAYER, m=only(141), k=only(384), recipes=_BLOCKS),
    _LONG,
    _IRREGULAR,
)


def parts(counts: Counts) -> list[Part]:
    return [
        *(functools.partial(_compiled, variant) for variant in _COMPILED),
        *(functools.partial(_every_tile, variant) for variant in _ON_EVERY_TILE),
        *(functools.partial(_split_sum, variant) for variant in _SPLIT),
        *(functools.partial(_conversion, *kind) for kind in conversions.KINDS),
    ]


def _both_ways(case: Case, run: Run, prepare: Callable[[Case], Callable[[], Results]]) -> int:
    """The first run also compiles, and makes any self-check."""
    case.check(prepare(case.on(run.device, guards=False))())
    there = case.on(run.device)
    call = prepare(there)
    with guarded_allocations(run.device) as buffers:
        results = call()
    case.check(results)
    if not {x.data_ptr() for x in results} <= {x.data_ptr() for x in buffers}:
        raise WrongResult("the result was allocated in a way that this check cannot guard")
    for before, after in zip(case.tensors, there.tensors, strict=True):
        if not torch.equal(*(storage_of(x).cpu().view(torch.uint8) for x in (before, after))):
            raise WrongResult(f"an input of {tuple(before.shape)} was overwritten")
    return 2


def _every_tile(variant: Gemms, run: Run) -> int:
    """Within one tile, and then with more tiles than cores. Steps of 16 keep the same kernels."""
    more = 16 * (math.isqrt(targets.require_target(run.device).cores * _LARGEST_TILE) // 16)
    large = replace(variant, m=only(variant.m[0] + more), n=only(variant.n[0] + more))
    return sum(2 * len(_on_each_path(x, run)) for x in (variant, large))


def _split_sum(variant: Gemms, run: Run) -> int:
    ran = _on_each_path(variant, run)
    if variant.m[0] <= 16 and not any(config.splits > 1 for config in ran):
        raise WrongResult("no path split the sum")
    return 2 * len(ran)


def _on_each_path(variant: Gemms, run: Run) -> list[GemmConfig]:
    """A path that failed its self-check is never used, so it is left out."""
    case, target = draw(variant, run, coarse=True), targets.require_target(run.device)

    def laid_out(there: Case) -> tuple[Any, ...]:
        call = BINDERS[there.op](*there.args)
        gemm = describe(call)
        return gemm, *gemm_execution.lay_out(call, gemm, None)

    def prepare(path: paths.Path[Any], there: Case) -> Callable[[], Results]:
        gemm, inputs, _ = laid_out(there)
        return lambda: (gemm_execution.run(path, gemm, inputs),)

    request, doing = laid_out(case.on(run.device))[2], run.doing
    ran, wrong = [], []
    for path in paths.every_gemm_path(target, request, settings()):
        run.doing = f"{path.name} of {doing}"
        check = gemm_check.eager_check(target, run.device, request, path)
        if path.config and trust.is_trusted(target, run.device, check):
            ran.append(path.config)
            try:
                _both_ways(case, run, functools.partial(prepare, path))
            except Exception as error:  # the other tiles may be sound
                wrong.append(f"{path.name}: {trust.summarise(error)}")
    run.doing = doing
    if wrong or not ran:
        count = f"{len(wrong)} of {len(ran)} paths failed"
        raise WrongResult(
            "; ".join([count, *wrong[:3]]) if ran else "no kernel passed its self-check"
        )
    return ran


def _conversion(op: str, recipe: str, run: Run) -> int:
    """Rows that a kernel holds whole, and rows too long for that."""
    calls = 0
    for rows, k in ((131, 203), (3, 16411)):
        case = draw(conversions.Conversions(op, recipe, only(rows), only(k)), run)
        with on_our_kernels():
            calls += _both_ways(case, run, lambda there: there)
    return calls


def _compiled(variant: Gemms, run: Run) -> int:
    from torch_fp8_ascend.lowerings.interpreted import interpreted_inductor

    case = draw(variant, run, coarse=True)
    op = case.op
    torch.compiler.reset()
    # A graph from the cache would leave no record of its templates.
    options: Any = {"fx_graph_cache": False}
    case.op = torch.compile(lambda *args: op(*args), fullgraph=True, dynamic=False, options=options)
    with (
        interpreted_inductor() if run.device.type == "cpu" else contextlib.nullcontext(),
        on_our_kernels("template"),
    ):
        return _both_ways(case, run, lambda there: there)
