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
    if reason := routing.why_not_template(fake, gemm, target):
        record.note(op, gemm.recipe, "eager op", reason)
        return eager_op(*args, **kwargs)
    choice = routing.choose(routing.traced_work(node, gemm, target, inline=False))
    if choice.path.config is None:
        record.note_path(op, gemm.recipe, choice.path)
        return eager_op(*args, **kwargs)
    scales: list[Any] = []
    blocks, leaves = [], {}
    for operand, scaling in ((gemm.a, call.scaling_a), (gemm.b, call.scaling_b)):
        scale, block = scaling.split(has_blocks=bool(gemm.span))
        axes = Axes.ROWS if operand.recipe is Recipe.ROWWISE else Axes.NONE
        leaf = Expr("leaf", (), torch.float32, axes)
        if scale is not None and not gemm.groups:  # whose scheduler moves the scale's address
            leaves[leaf], scale = buffers.vector(scale), leaf
        scales.append(scale)
        blocks.append(block)
    finish = call.bias, call.scale_result
    sources = Sources(call.a, call.b, scales[0], scales[1], leaves, *finish, *blocks)
    sources.offs = call.offs
    return lower_gemm(op, gemm, choice, sources)


def lower_gemm(op: object, gemm: Gemm, choice: Choice, sources: Sources) -> ir.TensorBox:
    """For a choice of a template."""
    work, configs = choice.work, [choice.path.config]
    # Split-K is two kernels, which Inductor cannot time as one.
    # And Inductor would time a grouped GEMM on random offsets.
    can_time = configs[0].split_k == 1 and not gemm.groups
    if (config.max_autotune or config.max_autotune_gemm) and can_time:
        configs = routing.tiles_to_time(choice)
        reason = f"timed {len(configs)} tiles for {work.target.name}"
        record.note(op, gemm.recipe, "template", reason)
    else:
        record.note_path(op, gemm.recipe, choice.path, "template")
    layout = ir.FixedLayout(work.device, gemm.out_dtype, [*map(buffers.as_sympy, gemm.out_shape)])
    out = render_gemm(choice, gemm, lay_out(sources, gemm, choice), configs, layout)
    # A tile chosen with no epilogue in mind takes none, not even an unrelated op of its size.
    epilogues.limit(out, choice, [x.tile for x in configs if work.request.epilogue])
    return out


def lay_out(sources: Sources, gemm: Gemm, choice: Choice) -> Sources:
    """As the choice expects them."""
    chosen, aligned = choice.path.config, choice.work.request.memory.aligned
    changes: dict[str, Any] = {}
    for side, operand, k_major in (
        ("a", gemm.a, chosen.a_k_major),
        ("b", gemm.b, chosen.b_k_major),
    ):
        if isinstance(data := getattr(sources, side), ir.IRNode):
            changes[side] = buffers.rows_by_k(
                data, operand.k_dim, k_major, aligned, chosen.emulated
            )
        if (blocks := getattr(sources, f"blocks_{side}")) is not None:
            needs_k_major = chosen.multiply == "dot_scaled" or chosen.tile.codes_in_fours
            how = operand.grid, needs_k_major, side == "b" and gemm.groups is not None
            changes[f"blocks_{side}"] = buffers.block_scales(
                blocks, *how, chosen.tile.codes_in_fours
            )
    if gemm.out_dtype not in FP8_DTYPES:
        sources = dataclasses.replace(sources, scale_result=None)
    for name in "scale_a", "scale_b", "bias", "scale_result", "offs":
        if isinstance(tensor := getattr(sources, name), ir.IRNode):
            changes[name] = buffers.vector(tensor)
    return dataclasses.replace(sources, **changes)
