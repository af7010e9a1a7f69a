"""The outputs of a template. Inductor gives it one, so the others are inputs that it writes to."""

from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.utils import triton_type
from torch.utils._sympy.functions import CeilDiv

from torch_fp8_ascend.lowerings import buffers
from torch_fp8_ascend.lowerings.emit import Emitter
from torch_fp8_ascend.lowerings.expressions import Axes, Expr
from torch_fp8_ascend.lowerings.template import store_output
from torch_fp8_ascend.scaling.formats import FP8_DTYPES


class Outputs:
    """Each is an (M or 1) by (K, its blocks, or 1) matrix."""

    def __init__(
        self,
        exprs: Sequence[Expr],
        m: sympy.Expr,
        k: sympy.Expr,
        span: int,
        device: torch.device,
        emulated: bool,
        guest: str = "",
    ) -> None:
        """`guest` is a prefix for the names of outputs in a template whose own is another's."""
        self.exprs, self._span, self._name = exprs, span, f"{guest}written"
        # A chip may not know an FP8 type, and Triton has no e8m0.
        self._stored = [
            torch.uint8
            if x.dtype.itemsize == 1 and (emulated or x.dtype not in FP8_DTYPES)
            else x.dtype
            for x in exprs
        ]
        whole = (i for i, x in enumerate(exprs) if Axes.K in x.axes)
        narrowest = min(whole, key=lambda i: exprs[i].dtype.itemsize)
        self._main = None if guest else narrowest
        self.layout = ir.FixedLayout(device, self._stored[narrowest], [m, k])
        blocks = 2 * CeilDiv(k, 64) if span == 32 else CeilDiv(k, 128)  # MX's come in pairs
        along_k = {Axes.K: k, Axes.BLOCKS: blocks, Axes.NONE: 1}
        self._others = {
            i: lowering.empty_strided(
                [m if Axes.ROWS in x.axes else 1, along_k[x.axes & Axes.K]],
                None,
                dtype=self._stored[i],
                device=device,
            )
            for i, x in enumerate(exprs)
            if i != self._main
        }
        realize = ir.ExternKernel.realize_input
        self.written = {f"{self._name}{i}": realize(x) for i, x in self._others.items()}

    def store_per_row(self, emit: Emitter) -> None:
        """Those that do not vary along K."""
        rows, count = emit.block.rows, emit.block.row_count
        for i in self._others:
            if not (axes := self.exprs[i].axes) & Axes.K:
                self._store(emit, i, rows, f"{rows} < {count if axes else 1}")

    def store_block(self, emit: Emitter, start: str) -> None:
        """The rest, for the block that the emitter has entered at column `start`."""
        block, span = emit.block, self._span
        rows, length = block.rows, block.length
        for i in self._others:
            if Axes.K in self.exprs[i].axes:
                self._store(emit, i, f"{rows} * {length} + k", "inside")
            elif Axes.BLOCKS in self.exprs[i].axes:
                count = f"2 * tl.cdiv({length}, 64)" if span == 32 else f"tl.cdiv({length}, 128)"
                lanes = f"tl.arange(0, {block.width} // {span})[None, :]"
                emit.line(f"span = {start} // {span} + {lanes}\nspans = {count}")
                inside = f"({rows} < {block.row_count}) & (span < spans)"
                self._store(emit, i, f"{rows} * spans + span", inside)
        if self._main is not None:
            emit.line(f"data = {emit.value(self.exprs[self._main])}\nidx_m = {rows}\nidx_n = k")
            shape = f"{block.height}, {block.width}"
            emit.line(store_output("'idx_m', 'idx_n'", "data", "inside", shape))

    def results(self, main: ir.TensorBox | None) -> list[ir.TensorBox]:
        found: Any = self._others | {self._main: main}
        return [
            found[i]
            if self._stored[i] == x.dtype
            else ir.TensorBox(buffers.reinterpreted(found[i], x.dtype))
            for i, x in enumerate(self.exprs)
        ]

    def _store(self, emit: Emitter, i: int, address: str, mask: str) -> None:
        value = f"{emit.value(self.exprs[i])}.to({triton_type(self._stored[i])})"
        emit.line(f"tl.store({self._name}{i} + ({address}), {value}, {mask})")
