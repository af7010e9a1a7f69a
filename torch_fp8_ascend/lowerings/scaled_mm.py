"""Lowers `_scaled_mm` and `_scaled_mm_v2` to the template, or to a call of the eager op."""

import dataclasses
import os
from typing import Any

import torch
from torch._inductor import config, ir, lowering
from torch._inductor.codegen.common import BackendFeature, has_backend_feature
from torch._inductor.virtualized import V
from torch._ops import OpOverload

from torch_fp8_ascend import targets
from torch_fp8_ascend.lowerings import epilogues, layouts
from torch_fp8_ascend.ops import overrides, record
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm, describe
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.sizes import holds
from torch_fp8_ascend.targets.plan import Memory, candidates, plan_gemm
from torch_fp8_ascend.targets.target import Target

# One kernel serves every value of a dynamic M, so it is never tiled as if M were always tiny.
_LEAST_DYNAMIC_SIZE = 128
_UNKNOWN_SIZE = 4096


def npu_backend() -> str:
    """torch_npu sets this variable while it compiles, however the user chose the backend."""
    return os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default")


def lower_scaled_mm(op: OpOverload, *args: Any, **kwargs: Any) -> ir.TensorBox | None:
    """None leaves a device that we do not serve to the stock lowering."""
    call = BINDERS[op](*args, **kwargs)
    device = call.a.get_device()
    if not overrides.is_installed(device.type):
        return None
    node = V.graph.current_node
    fake_args, fake_kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    gemm = describe(BINDERS[op](*fake_args, **fake_kwargs))
    target = targets.target_for(device)
    if gemm is None or target is None:
        return call_eager_op(op, *args, **kwargs)
    if reason := _why_not_template(call, gemm):
        record.note(op, gemm.recipe, "eager op", reason)
        return call_eager_op(op, *args, **kwargs)
    return _lower_to_template(op, call, gemm, target)


def call_eager_op(op: OpOverload, *args: Any, **kwargs: Any) -> ir.TensorBox:
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)


def _why_not_template(call: Call[ir.TensorBox], gemm: Gemm) -> str | None:
    device = call.a.get_device_or_error()
    if device.type == "npu" and npu_backend() != "default":
        return f"torch_npu's {npu_backend()} backend takes no Triton template"
    if not has_backend_feature(device, BackendFeature.TRITON_TEMPLATES):
        return f"Inductor's {device.type} backend takes no Triton template"
    if any(holds(size == 0) for size in (gemm.m, gemm.n, gemm.k)):
        return "a size is 0"
    if holds(gemm.m == 1) and holds(gemm.n == 1):
        return "Inductor would store a lone element with no mask"
    scales = *call.scaling_a.tensors, *call.scaling_b.tensors, call.scale_result, call.bias
    if device.type == "cpu" and any(x is not None and not x.get_size() for x in scales):
        return "Inductor passes a 0-D CPU tensor by value"
    return None


def _lower_to_template(
    op: OpOverload, call: Call[ir.TensorBox], gemm: Gemm, target: Target
) -> ir.TensorBox:
    a, a_k_contiguous = layouts.rows_by_k(call.a, gemm.a.k_dim)
    b, b_k_contiguous = layouts.rows_by_k(call.b, gemm.b.k_dim)
    scales = [layouts.vector(scaling.tensors[0]) for scaling in (call.scaling_a, call.scaling_b)]
    scale_result = call.scale_result if gemm.out_dtype in FP8_DTYPES else None
    aligned = target.descriptors and layouts.is_aligned(a) and layouts.is_aligned(b)
    memory = Memory(a_k_contiguous, b_k_contiguous, aligned)

    (m, k), n = a.get_size(), b.get_size()[0]
    typical = dataclasses.replace(gemm, m=_typical(m), n=_typical(n), k=_typical(k))
    epilogue = epilogues.may_follow(V.graph.current_node)
    if config.max_autotune or config.max_autotune_gemm:
        configs = candidates(target, typical, memory, epilogue)
        record.note(op, gemm.recipe, "template", f"timed {len(configs)} tiles for {target.name}")
    else:
        configs = [plan_gemm(target, typical, memory, epilogue)]
        record.note(
            op, gemm.recipe, "template", f"cheapest tile for {target.name}", configs[0].tile
        )

    from torch_fp8_ascend.lowerings.template import render_gemm  # imports Triton

    out = render_gemm(
        gemm,
        configs,
        ir.FixedLayout(a.get_device_or_error(), gemm.out_dtype, [m, n]),
        operands_and_scales=[a, b, *scales],
        bias=None if call.bias is None else layouts.vector(call.bias),
        scale_result=None if scale_result is None else layouts.vector(scale_result),
    )
    # A tile chosen with no epilogue in mind takes none, not even an unrelated op of its size.
    rooms = [choice.tile.epilogue_room if epilogue else 0 for choice in configs]
    epilogues.bound(out, min((room for room in rooms if room is not None), default=None))
    return out


def _typical(size: Any) -> int:
    hint = V.graph.sizevars.optimization_hint(size, fallback=_UNKNOWN_SIZE)
    return max(hint, _LEAST_DYNAMIC_SIZE) if size.free_symbols else hint
