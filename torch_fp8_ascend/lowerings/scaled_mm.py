"""Lowers the scaled GEMM ops to the template, or to a call of the eager op."""

import dataclasses
from typing import Any

import torch
from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V
from torch._ops import OpOverload

from torch_fp8_ascend import backends
from torch_fp8_ascend.lowerings import buffers, epilogues, routing
from torch_fp8_ascend.lowerings.expressions import Axes, Expr
from torch_fp8_ascend.lowerings.gemm_template import Sources, render_gemm
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.ops import overrides
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.runtime import record
from torch_fp8_ascend.scaling.describe import Gemm, describe
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.recipes import Recipe


def lower_scaled_mm(op: OpOverload, *args: Any, **kwargs: Any) -> ir.TensorBox | None:
    """None leaves a device that we do not serve to the stock lowering."""
    call, node = BINDERS[op](*args, **kwargs), V.graph.current_node
    device = call.a.get_device()
    if not overrides.is_installed(device.type):
        return None
    eager_op = lowering.fallback_handler(op, add_to_fallback_set=False)
    fake = routing.fake_call(node)
    gemm, target = describe(fake), backends.target_for(device)
    if target is None:
        return eager_op(*args, **kwargs)
    if reason := routing.why_not_template(fake, gemm):
        record.note(op, gemm.recipe, "eager op", reason)
        return eager_op(*args, **kwargs)
    choice = routing.choose(routing.traced_work(node, gemm, target, inline=False))
    if choice.path.config is None:
        record.note_path(op, gemm.recipe, choice.path)
        return eager_op(*args, **kwargs)
    scales, blocks, leaves = [], [], {}
    for operand, scaling in ((gemm.a, call.scaling_a), (gemm.b, call.scaling_b)):
        scale, block = scaling.split(has_blocks=bool(gemm.span))
        axes = Axes.ROWS if operand.recipe is Recipe.ROWWISE else Axes.NONE
        leaf = Expr("leaf", (), torch.float32, axes)
        if scale is not None:
            leaves[leaf] = buffers.vector(scale)
        scales.append(None if scale is None else leaf)
        blocks.append(block)
    finish = call.bias, call.scale_result
    sources = Sources(call.a, call.b, scales[0], scales[1], leaves, *finish, *blocks)
    return lower_gemm(op, gemm, choice, sources)


def lower_gemm(op: object, gemm: Gemm, choice: Choice, sources: Sources) -> ir.TensorBox:
    """For a choice of a template."""
    work, configs = choice.work, [choice.path.config]
    # Split-K is two kernels, which Inductor cannot time as one.
    if (config.max_autotune or config.max_autotune_gemm) and configs[0].split_k == 1:
        configs = routing.tiles_to_time(choice)
        reason = f"timed {len(configs)} tiles for {work.target.name}"
        record.note(op, gemm.recipe, "template", reason)
    else:
        record.note_path(op, gemm.recipe, choice.path, "template")
    layout = ir.FixedLayout(work.device, gemm.out_dtype, [*map(buffers.as_sympy, gemm.out_shape)])
    out = render_gemm(choice, gemm, _lay_out(sources, gemm, choice), configs, layout)
    # A tile chosen with no epilogue in mind takes none, not even an unrelated op of its size.
    epilogues.limit(out, choice, [x.tile for x in configs if work.request.epilogue])
    return out


def _lay_out(sources: Sources, gemm: Gemm, choice: Choice) -> Sources:
    """As the choice expects them."""
    chosen, aligned = choice.path.config, choice.work.request.memory.aligned
    changes: dict[str, Any] = {}
    for side, operand, k_major in (
        ("a", gemm.a, chosen.a_k_major),
        ("b", gemm.b, chosen.b_k_major),
    ):
        if not isinstance(data := getattr(sources, side), Expr):
            changes[side] = buffers.rows_by_k(
                data, operand.k_dim, k_major, aligned, chosen.emulated
            )
        if (blocks := getattr(sources, f"blocks_{side}")) is not None:
            needs_k_major = chosen.multiply == "dot_scaled"
            changes[f"blocks_{side}"] = buffers.block_scales(blocks, operand.grid, needs_k_major)
    scale_result = sources.scale_result if gemm.out_dtype in FP8_DTYPES else None
    for name, tensor in (("bias", sources.bias), ("scale_result", scale_result)):
        changes[name] = None if tensor is None else buffers.vector(tensor)
    return dataclasses.replace(sources, **changes)
