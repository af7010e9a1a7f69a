"""Known-answer tests of the templates. Inductor's compile mode makes another binary."""

import itertools
import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch.fx.experimental.proxy_tensor import make_fx

from torch_fp8_ascend import patches
from torch_fp8_ascend.backends.request import Request
from torch_fp8_ascend.backends.target import Target
from torch_fp8_ascend.ops.quantize import Pair, quantize
from torch_fp8_ascend.reference import quantize as reference
from torch_fp8_ascend.runtime.gemm_check import probe_for
from torch_fp8_ascend.runtime.paths import Path
from torch_fp8_ascend.runtime.verdicts import Check
from torch_fp8_ascend.scaling.describe import Operand
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import round_up
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.case import Case
from torch_fp8_ascend.testing.conversions import Conversions
from torch_fp8_ascend.testing.formats import WrongResult
from torch_fp8_ascend.testing.gemms import Gemms
from torch_fp8_ascend.testing.mlps import Mlps

# What the caller's compilation may have asked for, and a check must not have.
_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("fx_graph_cache", "fx_graph_remote_cache", "cpp_wrapper", "freezing"), False),
    **dict.fromkeys(("max_autotune", "max_autotune_gemm", "triton.cudagraphs"), False),
    **dict.fromkeys(
        ("joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_custom_pre_pass")
    ),
}

GEMM, LAYER, CAST = "a compiled GEMM", "a compiled layer", "a compiled cast"
_thread = threading.local()  # each check has a thread of its own


def path_under_test(what: str) -> Path | None:
    """While a check compiles, the path that this kind of work must take."""
    if (paths := getattr(_thread, "paths", None)) is None:
        return None
    _thread.asked.add(what)
    return paths.get(what, Path("eager op" if what == GEMM else "unfused"))


def gemm(target: Target, device: torch.device, request: Request, path: Path, any_k: bool) -> Check:
    probes = _probes(target, request, path, any_k)

    def run() -> None:
        for probe in probes:
            case = probe.draw(random.Random(0), "probe").on(device)
            case.check(_compile_and_run(case, case.op, {GEMM: path}))

    return Check(f"template {path.name}: {', '.join(map(str, probes))} {path.config!r}", run)


def layer(
    target: Target,
    device: torch.device,
    request: Request,
    result: torch.dtype,
    path: Path,
    any_k: bool,
) -> Check:
    """A SiLU stands for any pointwise work, and one weight of two halves for two weights."""
    recipe = {0: None, 32: "1x32", 128: "1x128"}[request.result_span]
    probes = []
    for probe in _probes(target, request, path, any_k):
        n: Any = probe.n
        if request.gated:
            n = 2 * (round_up(n, 128) if probe.recipes[1] == "128x128" else n)
        out = torch.bfloat16 if probe.out == torch.float16 else probe.out  # fp16 would overflow
        probes.append(Mlps(replace(probe, n=n, out=out), request.gated, recipe, result))

    def run() -> None:
        for probe in probes:
            case = probe.draw(random.Random(0)).on(device)
            probe.check(case, _compile_and_run(case, case.op, {LAYER: path}))

    return Check(f"layer {path.name}: {', '.join(map(str, probes))} {path.config!r}", run)


def _probes(target: Target, request: Request, path: Path, any_k: bool) -> list[Gemms]:
    step = path.config.tile.k
    lengths = (step, step - 16, 3 * step, 3 * step - 16) if any_k else (request.gemm.k,)
    # Within one block, a block recipe is a rowwise one, and a dynamic K is guarded against that.
    requests = [
        replace(request, gemm=replace(request.gemm, k=k))
        for k in lengths
        if not (any_k and k <= request.gemm.span)
    ]
    probes = [probe_for(target, x, path) for x in requests]
    if request.memory.a_computed:
        return [replace(probe, form="quantized", v2=False) for probe in probes]
    return probes


def quantizer(
    target: Target, device: torch.device, operand: Operand, path: Path, both_axes: bool
) -> Check:
    """The kernel that the fusion pass writes for amax, scale and cast."""
    sizes = 4 * target.vector.programs + 1, target.vector.block // 2 - 16
    is_square = operand.recipe is Recipe.BLOCK_128X128
    sizes = (128 + 19, sizes[1]) if is_square else sizes
    op = "quantize_with_transpose" if both_axes else "quantize"
    probe = Conversions(op, operand.recipe.value, *sizes, narrow=operand.dtype, hard=True)
    if by_columns := operand.k_dim == 0:
        probe = replace(probe, style=Style("columns"))

    def down_columns(x: torch.Tensor, dtype: torch.dtype) -> Pair:
        """The pass takes only a chain that is spelled out."""
        data, scale = reference.quantize(x, operand.recipe, dtype, native=True)
        return data.contiguous(), scale

    def graph(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> list[torch.Tensor]:
        x = x.neg().neg() if is_square else x  # with nothing before it, the eager op would stay
        pairs = [down_columns(x, dtype) if by_columns else quantize(x, recipe, dtype)]
        pairs += [down_columns(x.t(), dtype)] if both_axes else []
        products = []
        for data, scale in pairs:
            few = scale[: 1 if is_square else 16].transpose(0, 1)
            products.append(torch._scaled_mm(data, data[:16].t(), scale, few, out_dtype=x.dtype))
        return [*itertools.chain(*pairs), *products]

    def run() -> None:
        case = probe.draw(random.Random(0)).on(device)
        case.check(_compile_and_run(case, graph, {CAST: path})[: 2 + 2 * both_axes])

    return Check(f"template {path.name}: {probe!r}", run)


def _compile_and_run(
    case: Case, function: Callable[..., Any], paths: dict[str, Path]
) -> Sequence[torch.Tensor]:
    """With no Dynamo, whose lock the compilation that is waiting for this one holds."""

    def graph(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return replace(case.with_tensors(tensors), op=function)()

    _thread.paths, _thread.asked = paths, set()
    with (
        autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        patches.output_code_unsaved(),
    ):
        traced = make_fx(graph, tracing_mode="fake")(*case.tensors)
        compiled: Any = torch._inductor.compile(traced, case.tensors, dict(_OPTIONS))  # type: ignore[arg-type]
    if missed := paths.keys() - _thread.asked:
        raise WrongResult(f"the check did not reach {missed.pop()}")
    return compiled(*case.tensors)
