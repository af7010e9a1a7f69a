"""Every kernel stays inside its buffers at ragged sizes.

Each runs among guard bytes, and on buffers that end with their last element, for a memory checker.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from torch_fp8_ascend import backends, patches
from torch_fp8_ascend.diagnostics.stress.common import Counts, Part, Run, draw, on_our_kernels
from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.runtime import gemm_execution, paths, selector
from torch_fp8_ascend.runtime.failures import summarise
from torch_fp8_ascend.runtime.gemm import EagerGemm
from torch_fp8_ascend.runtime.settings import settings
from torch_fp8_ascend.scaling.describe import describe
from torch_fp8_ascend.testing import conversions
from torch_fp8_ascend.testing.buffers import Style, blank, check_guards, copied, storage_of
from torch_fp8_ascend.testing.case import Case, Results
from torch_fp8_ascend.testing.formats import BF16, E4M3, E5M2, FP4, FP32, WrongResult
from torch_fp8_ascend.testing.gemms import Gemms

_LARGEST_TILE = 128 * 256
_BLOCKS, _MX, _NVFP4 = ("1x128", "128x128"), ("1x32", "1x32"), ("1x16", "1x16")
# Rows of the operands and the output are whole 16 bytes, as the fastest loads need.
_GEMM = Gemms(37, 88, 272, bias=BF16)
_LONG = replace(_GEMM, m=5, n=51, k=8208)
_ODD = replace(_GEMM, n=83, fast=True)
_IRREGULAR = replace(_ODD, k=275, styles=(Style("columns"), Style(gaps="odd")))
_ON_EVERY_TILE = (
    _GEMM,
    replace(_GEMM, fast=True),
    replace(_GEMM, form="m"),
    replace(_GEMM, form="m", fast=True),
    replace(_GEMM, recipes=_BLOCKS),
    replace(_GEMM, recipes=_BLOCKS, form="k"),
    replace(_GEMM, recipes=_MX, layouts=("pairs",) * 2, k=320),
    replace(_GEMM, recipes=_MX, layouts=("swizzled",) * 2, form="n"),
    replace(_GEMM, recipes=_NVFP4, layouts=("swizzled",) * 2, dtypes=(FP4, FP4), k=278),
    replace(_IRREGULAR, dtypes=(E4M3, E5M2), out=E4M3, scale_result=True),
    replace(_IRREGULAR, form="stack", out=FP32),
    _ODD,
)
_SPLIT = (_LONG, replace(_LONG, recipes=_BLOCKS), replace(_LONG, m=70, fast=True))
# Hopper reads MX scales four at a time where K allows it.
_MX_IN_FOURS = replace(_GEMM, recipes=_MX, layouts=("pairs",) * 2, k=384)
_LAYER = replace(_GEMM, form="layer")
_COMPILED = (
    replace(_LAYER, m=1),
    replace(_LAYER, m=3),
    replace(_LAYER, m=3, k=384, recipes=_BLOCKS),
    replace(_LAYER, m=301, n=523),
    replace(_LAYER, m=141, recipes=("tensorwise", "tensorwise")),
    replace(_LAYER, m=141, k=384, recipes=_BLOCKS),
    _LONG,
    _IRREGULAR,
)


def parts(counts: Counts) -> list[Part]:
    return [
        *(functools.partial(_compiled, variant) for variant in _COMPILED),
        *(functools.partial(_every_tile, variant) for variant in _ON_EVERY_TILE),
        *(functools.partial(_split_k, variant) for variant in _SPLIT),
        *(functools.partial(_conversion, *kind) for kind in conversions.KINDS),
        functools.partial(_every_tile, _MX_IN_FOURS),
        functools.partial(_every_tile, replace(_MX_IN_FOURS, layouts=("swizzled",) * 2)),
        functools.partial(_split_k, replace(_MX_IN_FOURS, m=3, n=51, k=8320)),
    ]


@contextlib.contextmanager
def _guarded_allocations(device: torch.device) -> Iterator[list[torch.Tensor]]:
    """Puts guards around what our ops, and graphs that have been compiled, allocate meanwhile."""
    made: list[torch.Tensor] = []
    stock = torch.Tensor.new_empty

    def empty_strided(shape: Any, strides: Any, dtype: torch.dtype, **_: Any) -> torch.Tensor:
        made.append(copied(blank(shape, strides, dtype), device))
        return made[-1]

    def new_empty(like: torch.Tensor, *size: Any, **options: Any) -> torch.Tensor:
        if "device" in options:  # Triton's interpreter, making its own copies
            return stock(like, *size, **options)
        meta = stock(like, *size, **options, device="meta")
        return empty_strided(meta.shape, meta.stride(), meta.dtype)

    with (
        patches.replaced(torch.Tensor, "new_empty", new_empty),
        patches.allocating_with(empty_strided, device),
    ):
        yield made
    for buffer in made:
        check_guards(buffer)


def _both_ways(case: Case, run: Run, prepare: Callable[[Case], Callable[[], Results]]) -> int:
    """The first run also compiles, and makes any self-check."""
    case.check(prepare(case.on(run.device, guards=False))())
    there = case.on(run.device)
    call = prepare(there)
    with _guarded_allocations(run.device) as buffers:
        results = call()
    case.check(results)
    if not {x.data_ptr() for x in results} <= {x.data_ptr() for x in buffers}:
        raise WrongResult("the result was allocated in a way that this check cannot guard")
    for before, after in zip(case.tensors, there.tensors, strict=True):
        if not torch.equal(*(storage_of(x).cpu().view(torch.uint8) for x in (before, after))):
            raise WrongResult(f"an input of {tuple(before.shape)} was overwritten")
    return 2


def _every_tile(variant: Any, run: Run) -> int:
    """Within one tile, and then with more tiles than cores. Steps of 16 keep the same kernels."""
    more = 16 * (math.isqrt(backends.require_target(run.device).cores * _LARGEST_TILE) // 16)
    large = replace(variant, m=variant.m + more, n=variant.n + more)
    return sum(2 * len(_on_each_path(x, run)) for x in (variant, large))


def _split_k(variant: Any, run: Run) -> int:
    ran = _on_each_path(variant, run)
    if variant.m <= 16 and not any(config.split_k > 1 for config in ran):
        raise WrongResult("no path used split-K")
    return 2 * len(ran)


def _on_each_path(variant: Gemms, run: Run) -> list[GemmConfig]:
    """A path that failed its self-check is never used, so it is left out."""
    case, target = draw(variant, run, coarse=True), backends.require_target(run.device)

    def laid_out(there: Case) -> tuple[Any, ...]:
        call = BINDERS[there.op](*there.args)
        gemm = describe(call)
        return gemm, *gemm_execution.lay_out(call, gemm)

    def prepare(path: paths.Path, there: Case) -> Callable[[], Results]:
        gemm, inputs, _ = laid_out(there)
        return lambda: gemm_execution.run(target, gemm, inputs, path)[:1]

    request, doing = laid_out(case.on(run.device))[2], run.doing
    ran, wrong = [], []
    for path in paths.every_gemm_path(target, request, settings()):
        run.doing = f"{path.name} of {doing}"
        if path.config and not selector.failure(EagerGemm(target, run.device, request), path):
            ran.append(path.config)
            try:
                _both_ways(case, run, functools.partial(prepare, path))
            except Exception as error:  # the other tiles may be sound
                wrong.append(f"{path.name}: {summarise(error)}")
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
    for rows, k in ((131, 203), (3, 16411), (2, 32795)):
        case = draw(conversions.Conversions(op, recipe, rows, k), run)
        with on_our_kernels():
            calls += _both_ways(case, run, lambda there: there)
    return calls


def _compiled(variant: Any, run: Run) -> int:
    case = draw(variant, run, coarse=True)
    op = case.op
    torch.compiler.reset()
    # A graph from the cache would leave no record of its templates.
    options: Any = {"fx_graph_cache": False}
    case.op = torch.compile(lambda *args: op(*args), fullgraph=True, dynamic=False, options=options)
    with patches.inductor_on(run.device), on_our_kernels("template"):
        return _both_ways(case, run, lambda there: there)
