"""A cast in 128x128 blocks as a template, with the pointwise work before it."""

from dataclasses import replace

import torch
from torch._inductor import ir, lowering
from torch.utils._sympy.functions import CeilDiv

from torch_fp8_ascend.backends.planner import plan_rows
from torch_fp8_ascend.lowerings.expressions import Axes, Expr
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.lowerings.row_template import Kernel, Rows
from torch_fp8_ascend.scaling.formats import FP8_MAX

_FP32 = torch.float32
_BLOCKS = "for block in range(tl.program_id(0), tl.cdiv(M, 128) * across, tl.num_programs(0)):"
_BANDS = "for m0 in range(block // across * 128, tl.minimum(block // across * 128 + 128, M), {}):"


def render_squares(choice: Choice, rows: Rows, dtype: torch.dtype) -> list[ir.TensorBox]:
    """The data and the scales of the one output. UB holds only a band of a block at a time."""
    (value,), work = rows.outputs, choice.work
    config = plan_rows(work.target, 128, False, len(rows.leaves) + 4)
    config = replace(config, rows=min(config.rows, 128), emulated=choice.path.config.emulated)
    kernel, scale = Kernel(choice, config, rows), Expr("leaf", (), _FP32, Axes.NONE)
    data = Expr("convert", (Expr("div", (value, scale), _FP32, Axes.BOTH),), dtype, Axes.BOTH)
    emit, outputs = kernel.emit, kernel.outputs([data])

    def enter_band() -> None:
        emit.line(f"rows = (m0 + tl.arange(0, {config.rows})[:, None]).to(INDEX_DTYPE)")
        emit.enter_block("block % across * 128")

    emit.line("across = tl.cdiv(K, 128)")
    with emit.loop(_BLOCKS):
        emit.line(f"largest = tl.zeros(({config.rows}, 128), tl.int32)")
        with emit.loop(_BANDS.format(config.rows)):
            enter_band()
            bits = f"magnitude_bits(tl.where(inside, {emit.value(value)}, 0.0))"
            emit.line(f"largest = tl.maximum(largest, {bits})")
        amax = "tl.max(tl.max(largest, 0, keep_dims=True), 1, keep_dims=True)"
        emit.known[scale] = emit.assign(f"scale_for({amax}, LIMIT={FP8_MAX[dtype]})")
        emit.line(f"tl.store(scales + (block + tl.arange(0, 1)[None, :]), {emit.known[scale]})")
        with emit.loop(_BANDS.format(config.rows)):
            enter_band()
            outputs.store_block(emit, "0")
    grid = [CeilDiv(rows.m, 128), CeilDiv(rows.k, 128)]
    scales = lowering.empty_strided(grid, None, dtype=_FP32, device=work.device)
    written = {"scales": ir.ExternKernel.realize_input(scales)}
    return [*outputs.results(kernel.render(outputs.layout, written, columns=128)), scales]
