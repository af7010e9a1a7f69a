"""The known-answer test of a GEMM path. Its data and its answer come from `testing`."""

import random
from dataclasses import replace
from typing import Any

import torch

from torch_fp8_ascend.backends.ascend.nz import to_nz
from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.kernels.config import Tile
from torch_fp8_ascend.runtime import gemm_execution
from torch_fp8_ascend.runtime.paths import Path
from torch_fp8_ascend.runtime.verdicts import Check
from torch_fp8_ascend.scaling import call as calls
from torch_fp8_ascend.scaling.describe import describe
from torch_fp8_ascend.scaling.gemv import bind_weight_only, describe_weight_only
from torch_fp8_ascend.scaling.sizes import cdiv
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.case import Case
from torch_fp8_ascend.testing.gemms import Gemms

_VENDOR_TILE = Tile(128, 128, 256, cost=(1.0,))
_GROUPS = 4


def eager_check(target: Target, device: torch.device, request: Request, path: Path) -> Check:
    # v2 names its recipes, so no size can change what the probe means. Only v1 has `scale_result`.
    probe = replace(probe_for(target, request, path), v2=True)
    nz = request.memory.b_nz and path.kind == "vendor"  # which is another kernel

    def run() -> None:
        # The probe's MX scales are too extreme to fold, so they try only the kernel that redoes it.
        for kind in ("probe", "codes") if path.config and path.config.tile.unpacks else ("probe",):
            check(probe.draw(random.Random(0), kind).on(device))

    def check(case: Case) -> None:
        if probe.form == "weight-only":
            call, gemm = bind_weight_only(*case.args), describe_weight_only(*case.args)
        else:
            call = (calls.bind_grouped_v2 if request.gemm.groups else calls.bind_v2)(*case.args)
            call, gemm = replace(call, scale_result=case.extra), describe(call)
        inputs, _ = gemm_execution.lay_out(replace(call, b=to_nz(call.b)) if nz else call, gemm)
        case.check(gemm_execution.run(target, gemm, inputs, path)[:1])

    return Check(f"eager {path.name}{' NZ' * nz}: {probe} {path.config!r}", run)


def probe_for(target: Target, request: Request, path: Path) -> Gemms:
    """The same kernel, with ragged edges, more tiles than cores, and K in the call's own regime.

    Triton compiles anew for sizes that divide by 16, so N and K keep that property.
    """
    gemm, memory, config = request.gemm, request.memory, path.config
    tile, splits = (config.tile, config.split_k) if config else (_VENDOR_TILE, 1)
    down = 1 if splits > 1 or memory.a_computed else 2
    copies = splits * (_GROUPS if gemm.groups and gemm.groups.is_stacked("out") else 1)
    across = max(cdiv(target.cores + 1, down * copies), cdiv(256, tile.n), 2)
    m = 1 if request.prologue_rows == 1 else down * tile.m - 3
    n = across * tile.n - (16 if gemm.n % 16 == 0 else 5)
    n -= 32 * tile.balanced  # so that narrowed tiles start between the multiples of their width
    steps = 8 if request.cut == "k" else 1 if gemm.k <= tile.k else 3 * splits
    whole_pairs = config is not None and config.multiply == "dot_scaled"
    short = 64 if whole_pairs else 16 if memory.aligned or gemm.k % 16 == 0 else 22
    k = steps * tile.k - (short if gemm.k % tile.k else 0)
    form: Any = "weight-only" if gemm.a.dtype.itemsize > 1 else "mm"
    form = (request.cut or "stack") if gemm.groups else form
    ends: tuple[int, ...] = ()
    if request.cut == "k":  # one ragged step, none, a few whole ones, and many with ragged ends
        first = tile.k - 6
        ends = first, first, first + 2 * tile.k, k - 2
    elif request.cut:
        length = m if request.cut == "m" else n
        ends = length // 3, length // 3, length // 2, length - 2
    return Gemms(
        *(m, n, k),
        recipes=(gemm.a.recipe.value, gemm.b.recipe.value),
        layouts=(gemm.a.grid.layout, gemm.b.grid.layout),
        form=form,
        v2=not request.scale_result,
        dtypes=(gemm.a.dtype, gemm.b.dtype),
        out=gemm.out_dtype,
        bias=request.bias,
        scale_result=request.scale_result,
        second_levels=request.second_levels,
        folded=tile.unpacks,
        groups=_GROUPS,
        ends=ends,
        styles=tuple(
            Style("rows" if x else "columns") for x in (memory.a_k_major, memory.b_k_major)
        ),
    )
