"""Known-answer tests of the templates. Inductor's compile mode makes another binary."""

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
from torch_fp8_ascend.ops.quantize import quantize
from torch_fp8_ascend.reference import quantize as reference
from torch_fp8_ascend.runtime.gemm_check import probe_for
from torch_fp8_ascend.runtime.paths import Path
from torch_fp8_ascend.runtime.verdicts import Check
from torch_fp8_ascend.scaling.describe import Operand
from torch_fp8_ascend.testing.buffers import Style
from torch_fp8_ascend.testing.case import Case
from torch_fp8_ascend.testing.conversions import Conversions

# What the caller's compilation may have asked for, and a check must not have.
_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("fx_graph_cache", "fx_graph_remote_cache", "cpp_wrapper", "freezing"), False),
    **dict.fromkeys(("max_autotune", "max_autotune_gemm", "triton.cudagraphs"), False),
    **dict.fromkeys(
        ("joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_custom_pre_pass")
    ),
}

_thread = threading.local()  # each check has a thread of its own


def path_under_test(of_quantizer: bool) -> Path | None:
    """While a check compiles, the path that its GEMM or its quantiser must take."""
    return getattr(_thread, "paths", (None, None))[of_quantizer]


def gemm(target: Target, device: torch.device, request: Request, path: Path, any_k: bool) -> Check:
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
        probes = [replace(probe, form="quantized", v2=False) for probe in probes]

    def run() -> None:
        for probe in probes:
            case = probe.draw(random.Random(0), "probe").on(device)
            case.check(_compile_and_run(case, case.op, (path, Path("unfused"))))

    return Check(f"template {path.name}: {', '.join(map(str, probes))} {path.config!r}", run)


def quantizer(target: Target, device: torch.device, operand: Operand, path: Path) -> Check:
    """The kernel that the fusion pass writes for amax, scale and cast."""
    sizes = 4 * target.vector.programs + 1, target.vector.block // 2 - 16
    probe = Conversions("quantize", operand.recipe.value, *sizes, narrow=operand.dtype, hard=True)
    if by_columns := operand.k_dim == 0:
        probe = replace(probe, style=Style("columns"))

    def graph(x: torch.Tensor, recipe: str, dtype: torch.dtype) -> tuple[torch.Tensor, ...]:
        if by_columns:  # the pass takes only a chain that is spelled out
            data, scale = reference.quantize(x, operand.recipe, dtype, native=True)
            data = data.contiguous()
        else:
            data, scale = quantize(x, recipe, dtype)
        few = scale[:16].t()
        return data, scale, torch._scaled_mm(data, data[:16].t(), scale, few, out_dtype=x.dtype)

    def run() -> None:
        case = probe.draw(random.Random(0)).on(device)
        case.check(_compile_and_run(case, graph, (Path("eager op"), path))[:2])

    return Check(f"template {path.name}: {probe!r}", run)


def _compile_and_run(
    case: Case, function: Callable[..., Any], paths: tuple[Path, Path]
) -> Sequence[torch.Tensor]:
    """With no Dynamo, whose lock the compilation that is waiting for this one holds."""

    def graph(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        return replace(case.with_tensors(tensors), op=function)()

    _thread.paths = paths
    with (
        autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        patches.output_code_unsaved(),
    ):
        traced = make_fx(graph, tracing_mode="fake")(*case.tensors)
        compiled: Any = torch._inductor.compile(traced, case.tensors, dict(_OPTIONS))  # type: ignore[arg-type]
        return compiled(*case.tensors)
