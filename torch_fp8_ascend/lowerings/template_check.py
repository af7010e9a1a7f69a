"""Known-answer tests of the templates. Inductor's compile mode makes another binary."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor.graph import GraphLowering
from torch.fx.experimental.proxy_tensor import make_fx

from torch_fp8_ascend.kernels.config import GemmConfig
from torch_fp8_ascend.ops import conversion_check, gemm_check, plain_quantize
from torch_fp8_ascend.ops.conversion_execution import Conversion
from torch_fp8_ascend.ops.layouts import moved
from torch_fp8_ascend.ops.quantize import quantize
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.targets.paths import Path, Request
from torch_fp8_ascend.targets.target import Target
from torch_fp8_ascend.targets.trust import Check

EAGER_OP: Path[GemmConfig] = Path("eager op")
# What the caller's compilation may have asked for, and a check must not have.
_OPTIONS: dict[str, Any] = {
    **dict.fromkeys(("fx_graph_cache", "fx_graph_remote_cache", "cpp_wrapper", "freezing"), False),
    **dict.fromkeys(("max_autotune", "max_autotune_gemm", "triton.cudagraphs"), False),
    **dict.fromkeys(
        ("joint_custom_pre_pass", "joint_custom_post_pass", "post_grad_custom_pre_pass")
    ),
}

_thread = threading.local()  # each check has a thread of its own


def path_under_test() -> Path[GemmConfig] | None:
    """While a check compiles, the path that its GEMM must take."""
    return getattr(_thread, "path", None)


def quantizer_under_test() -> Target | None:
    return getattr(_thread, "quantizer", None)


def gemm(target: Target, device: torch.device, request: Request, path: Path[GemmConfig]) -> Check:
    probe = gemm_check.probe_for(target, request, path)
    operand = probe.gemm.a

    def run() -> str | None:
        call, x = gemm_check.make_call(probe), None
        if probe.memory.a_computed:
            conversion = Conversion(
                "quantize", operand.recipe, torch.bfloat16, operand.dtype, probe.gemm.k
            )
            x = conversion_check.hard_values(conversion, probe.gemm.m)
            call = _with_a(call, *plain_quantize.quantize(x, operand.recipe, operand.dtype))
        tensors = [tensor for _, tensor in call.tensors if tensor is not None]

        def graph(*given: torch.Tensor) -> tuple[torch.Tensor]:
            twins = {id(tensor): twin for tensor, twin in zip(tensors, given, strict=False)}
            traced = call.map(lambda tensor: twins[id(tensor)])
            if x is not None:
                traced = _with_a(traced, *quantize(given[-1], operand.recipe.value, operand.dtype))
            return (_scaled_mm(traced),)

        (result,) = _compile_and_run(path, graph, tensors if x is None else [*tensors, x], device)
        if x is not None and target.promote_every:  # sums of these values need more than 14 bits
            return gemm_check.mismatch(result, call, probe.gemm, slack=2**-10)
        return gemm_check.mismatch(result, call, probe.gemm)

    return Check(gemm_check.key_for("template", probe, path), run)


def quantizer(target: Target, device: torch.device, recipe: Recipe, dtype: torch.dtype) -> Check:
    """The kernel that the fusion pass writes for amax, scale and cast."""
    conversion = Conversion(
        "quantize", recipe, torch.bfloat16, dtype, target.vector.block // 2 - 16
    )

    def graph(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        data, scale = quantize(x, recipe.value, dtype)
        few = scale[:16].t()
        return data, scale, torch._scaled_mm(data, data[:16].t(), scale, few, out_dtype=x.dtype)

    def run() -> str | None:
        x = conversion_check.hard_values(conversion, 4 * target.vector.programs + 1)
        _thread.quantizer = target
        results = _compile_and_run(EAGER_OP, graph, [x], device)
        return conversion_check.mismatch(results, plain_quantize.quantize(x, recipe, dtype))

    return Check(f"template {conversion!r} {target.fp8}", run)


def _with_a(call: Call[torch.Tensor], a: torch.Tensor, scale: torch.Tensor) -> Call[torch.Tensor]:
    return replace(call, a=a, scaling_a=replace(call.scaling_a, tensors=[scale]))


def _scaled_mm(call: Call[torch.Tensor]) -> torch.Tensor:
    scalings = call.scaling_a, call.scaling_b
    if call.scaling_b.labels is not None:
        sides: Any = [part for x in scalings for part in (x.tensors, x.labels, x.swizzles)]
        return torch.ops.aten._scaled_mm_v2(call.a, call.b, *sides, call.bias, call.out_dtype)
    scales = [x.tensors[0] for x in scalings]
    return torch.ops.aten._scaled_mm(
        call.a, call.b, *scales, call.bias, call.scale_result, call.out_dtype
    )


@contextlib.contextmanager
def _output_code_unsaved() -> Iterator[None]:
    """Whoever is listening for generated code wants that of their own graph. This is global."""
    listener, GraphLowering.save_output_code = GraphLowering.save_output_code, None
    try:
        yield
    finally:
        GraphLowering.save_output_code = listener


def _compile_and_run(
    path: Path[GemmConfig],
    graph: Callable[..., Any],
    tensors: Sequence[torch.Tensor],
    device: torch.device,
) -> Sequence[torch.Tensor]:
    """With no Dynamo, whose lock the compilation that is waiting for this one holds."""
    inputs = [moved(tensor, device) for tensor in tensors]
    _thread.path = path
    with (
        autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
        _output_code_unsaved(),
    ):
        traced = make_fx(graph, tracing_mode="fake")(*inputs)
        compiled: Any = torch._inductor.compile(traced, inputs, dict(_OPTIONS))  # type: ignore[arg-type]
        return compiled(*inputs)
