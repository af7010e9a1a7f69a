"""Lowers the scaled GEMM ops to the template, or to a call of the eager op."""

import dataclasses
import os
from typing import Any

import sympy
import torch
from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V
from torch._ops import OpOverload

from torch_fp8_ascend import targets
from torch_fp8_ascend.lowerings import epilogues, layouts
from torch_fp8_ascend.lowerings.expressions import Axes, Expr
from torch_fp8_ascend.lowerings.sources import Sources
from torch_fp8_ascend.ops import overrides, record
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.scaling.call import Call
from torch_fp8_ascend.scaling.describe import Gemm, describe
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.scaling.sizes import holds
from torch_fp8_ascend.targets.plan import Memory, candidates, plan_gemm
from torch_fp8_ascend.targets.target import DECODE_ROWS, Target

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
    fake = fake_call(V.graph.current_node)
    gemm, target = describe(fake), targets.target_for(device)
    if target is None:
        return call_eager_op(op, *args, **kwargs)
    if reason := why_not_template(fake, gemm):
        record.note(op, gemm.recipe, "eager op", reason)
        return call_eager_op(op, *args, **kwargs)
    scales, blocks, leaves = [], [], {}
    for operand, scaling in ((gemm.a, call.scaling_a), (gemm.b, call.scaling_b)):
        scale, block = scaling.split(has_blocks=bool(gemm.span))
        axes = Axes.ROWS if operand.recipe is Recipe.ROWWISE else Axes.NONE
        leaf = Expr("leaf", (), torch.float32, axes)
        if scale is not None:
            leaves[leaf] = layouts.vector(scale)
        scales.append(None if scale is None else leaf)
        blocks.append(block)
    finish = call.bias, call.scale_result
    sources = Sources(call.a, call.b, scales[0], scales[1], leaves, *finish, *blocks)
    return lower_gemm(op, gemm, target, sources)


def fake_call(node: Any) -> Call[torch.Tensor]:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta["val"])
    return BINDERS[node.target](*args, **kwargs)


def call_eager_op(op: OpOverload, *args: Any, **kwargs: Any) -> ir.TensorBox:
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)


def why_not_template(call: Call[torch.Tensor], gemm: Gemm) -> str | None:
    device = call.a.device
    if gemm.groups:
        return "a grouped GEMM has no template"
    if device.type == "npu" and npu_backend() != "default":
        return f"torch_npu's {npu_backend()} backend takes no Triton template"
    if device.type == "cpu" and config.cpu_backend != "triton":
        return f"Inductor's {config.cpu_backend} backend takes no Triton template"
    if any(holds(size == 0) for size in (gemm.m, gemm.n, gemm.k)):
        return "a size is 0"
    if holds(gemm.m == 1) and holds(gemm.n == 1):
        return "Inductor would store a lone element with no mask"
    if device.type == "cpu" and any(x is not None and x.dim() == 0 for _, x in call.tensors):
        return "Inductor passes a 0-D CPU tensor by value"
    return None


def lower_gemm(op: object, gemm: Gemm, target: Target, sources: Sources) -> ir.TensorBox:
    from torch_fp8_ascend.lowerings.gemm_template import render_gemm  # imports Triton

    sources, memory = _lay_out(sources, gemm, target)
    m, n, k = (layouts.as_sympy(size) for size in (gemm.m, gemm.n, gemm.k))
    typical = dataclasses.replace(gemm, m=_typical(m), n=_typical(n), k=_typical(k))
    memory.scales_k_contiguous &= bool(k.is_number)  # dot_scaled needs whole pairs on every run
    epilogue = epilogues.may_follow(V.graph.current_node)
    configs = [plan_gemm(target, typical, memory, epilogue)]
    # A split sum is two kernels, which Inductor cannot time as one.
    if (config.max_autotune or config.max_autotune_gemm) and configs[0].splits == 1:
        configs = candidates(target, typical, memory, epilogue)
        record.note(op, gemm.recipe, "template", f"timed {len(configs)} tiles for {target.name}")
    else:
        record.note_gemm(op, gemm, "template", target, configs[0])
    layout = ir.FixedLayout(sources.b.get_device_or_error(), gemm.out_dtype, [m, n])
    out = render_gemm(gemm, sources, configs, layout, target.vector)
    # A tile chosen with no epilogue in mind takes none, not even an unrelated op of its size.
    rooms = [choice.tile.epilogue_room if epilogue else 0 for choice in configs]
    epilogues.bound(out, min((room for room in rooms if room is not None), default=None))
    return out


def _lay_out(sources: Sources, gemm: Gemm, target: Target) -> tuple[Sources, Memory]:
    a: Any = sources.a
    a_computed = isinstance(a, Expr)
    a, a_k_contiguous = (a, True) if a_computed else layouts.rows_by_k(a, gemm.a.k_dim)
    b, b_k_contiguous = layouts.rows_by_k(sources.b, gemm.b.k_dim)
    aligned = target.descriptors and layouts.is_aligned(b) and (a_computed or layouts.is_aligned(a))
    bias, scale_result = (
        None if tensor is None else layouts.vector(tensor)
        for tensor in (sources.bias, sources.scale_result if gemm.out_dtype in FP8_DTYPES else None)
    )
    grids = gemm.a.grid, gemm.b.grid
    blocks = [
        None if scale is None else layouts.block_scales(scale, grid)
        for scale, grid in zip((sources.blocks_a, sources.blocks_b), grids, strict=True)
    ]
    scales_contiguous = target.scaled_dot and all(
        map(layouts.has_k_contiguous_scales, blocks, grids)
    )
    scales = sources.scale_a, sources.scale_b, sources.leaves
    laid_out = Sources(a, b, *scales, bias, scale_result, *blocks)
    return laid_out, Memory(a_k_contiguous, b_k_contiguous, aligned, a_computed, scales_contiguous)


def _typical(size: sympy.Expr) -> int:
    sizes = V.graph.sizevars
    if size.is_number:
        return int(size)
    if sizes.statically_known_leq(size, DECODE_ROWS):
        return DECODE_ROWS
    return max(sizes.optimization_hint(size, fallback=_UNKNOWN_SIZE), _LEAST_DYNAMIC_SIZE)
