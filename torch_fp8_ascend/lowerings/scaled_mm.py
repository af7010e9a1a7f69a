"""Lowers the scaled GEMM ops to the template, or to a call of the eager op."""

import dataclasses
from typing import Any

import torch
from torch._inductor import config, ir, lowering
from torch._inductor.virtualized import V
from torch._ops import OpOverload

from torch_fp8_ascend import targets
from torch_fp8_ascend.lowerings import epilogues, layouts, routing
from torch_fp8_ascend.lowerings.expressions import Axes, Expr
from torch_fp8_ascend.lowerings.gemm_template import render_gemm
from torch_fp8_ascend.lowerings.sources import Sources
from torch_fp8_ascend.ops import overrides, record
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.scaling.describe import Gemm, describe
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.recipes import Recipe
from torch_fp8_ascend.targets.paths import Request
from torch_fp8_ascend.targets.plan import Memory
from torch_fp8_ascend.targets.target import Target
from torch_fp8_ascend.targets.trust import SelfCheckError


def lower_scaled_mm(op: OpOverload, *args: Any, **kwargs: Any) -> ir.TensorBox | None:
    """None leaves a device that we do not serve to the stock lowering."""
    call = BINDERS[op](*args, **kwargs)
    device = call.a.get_device()
    if not overrides.is_installed(device.type):
        return None
    fake = routing.fake_call(V.graph.current_node)
    gemm, target = describe(fake), targets.target_for(device)
    if target is None:
        return call_eager_op(op, *args, **kwargs)
    if reason := routing.why_not_template(fake, gemm):
        record.note(op, gemm.recipe, "eager op", reason)
        return call_eager_op(op, *args, **kwargs)
    request = routing.traced_request(V.graph.current_node, gemm, target, inline=False)
    if (path := routing.choose(target, device, request)).config is None:
        record.note_path(op, gemm.recipe, path)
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
    return lower_gemm(op, gemm, target, request, sources)


def call_eager_op(op: OpOverload, *args: Any, **kwargs: Any) -> ir.TensorBox:
    return lowering.fallback_handler(op, add_to_fallback_set=False)(*args, **kwargs)


def lower_gemm(
    op: object, gemm: Gemm, target: Target, request: Request, sources: Sources
) -> ir.TensorBox:
    """For a request that `routing.choose` has given a template."""
    device = sources.b.get_device_or_error()
    traced = routing.choose(target, device, request).config
    assert traced is not None
    as_bytes = traced.multiply == "bytes"
    sources, memory = _lay_out(sources, gemm, target, as_bytes, request.memory.scales_k_contiguous)
    request = dataclasses.replace(request, memory=memory)
    path = routing.choose(target, device, request)
    if path.config is None or (path.config.multiply == "bytes") != as_bytes:
        raise SelfCheckError(f"no template serves the layouts that Inductor chose: {path.reason}")
    configs = [path.config]
    # A split sum is two kernels, which Inductor cannot time as one.
    if (config.max_autotune or config.max_autotune_gemm) and path.config.splits == 1:
        configs = routing.trusted_tiles(target, device, request, path.config)
        record.note(op, gemm.recipe, "template", f"timed {len(configs)} tiles for {target.name}")
    else:
        record.note_path(op, gemm.recipe, path, "template")
    layout = ir.FixedLayout(device, gemm.out_dtype, list(map(layouts.as_sympy, gemm.out_shape)))
    out = render_gemm(gemm, sources, configs, layout, target.vector)
    # A tile chosen with no epilogue in mind takes none, not even an unrelated op of its size.
    rooms = [choice.tile.epilogue_room if request.epilogue else 0 for choice in configs]
    epilogues.bound(out, _least(rooms), _least([x.tile.epilogue_weight for x in configs]))
    return out


def _least(limits: list[int | None]) -> int | None:
    return min((limit for limit in limits if limit is not None), default=None)


def _lay_out(
    sources: Sources, gemm: Gemm, target: Target, as_bytes: bool, scales_contiguous: bool
) -> tuple[Sources, Memory]:
    a: Any = sources.a
    a_computed = isinstance(a, Expr)
    a, a_k_contiguous = (a, True) if a_computed else layouts.rows_by_k(a, gemm.a.k_dim, as_bytes)
    b, b_k_contiguous = layouts.rows_by_k(sources.b, gemm.b.k_dim, as_bytes)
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
    scales_contiguous = scales_contiguous and all(
        map(layouts.has_k_contiguous_scales, blocks, grids)
    )
    scales = sources.scale_a, sources.scale_b, sources.leaves
    laid_out = Sources(a, b, *scales, bias, scale_result, *blocks)
    return laid_out, Memory(a_k_contiguous, b_k_contiguous, aligned, a_computed, scales_contiguous)
