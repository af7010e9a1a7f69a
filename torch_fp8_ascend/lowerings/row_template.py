"""Expressions over the rows of a matrix as an Inductor template, with any number of outputs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch._inductor import ir, lowering
from torch._inductor.select_algorithm import SymbolicGridFn
from torch._inductor.utils import triton_type
from torch.utils._sympy.functions import CeilDiv

from torch_fp8_ascend.backends.planner import plan_rows
from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.lowerings import buffers, epilogues
from torch_fp8_ascend.lowerings.emit import Block, Emitter, library
from torch_fp8_ascend.lowerings.expressions import ROW_REDUCTIONS, SPAN, Axes, Expr, find
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.lowerings.template import Size, generate, store_output
from torch_fp8_ascend.scaling.formats import FP8_MAX

# Up to this many elements, every program finds a tensorwise amax for itself, which saves a launch.
_SMALL_MATRIX = 32768
_OWN_ROWS = "tl.program_id(0) * ROWS, M, tl.num_programs(0) * ROWS"
# Indexing it as (rows, K) instead takes five times the UB.
_TRANSPOSED_LOAD = """tl.trans(tl.load(
    {0} + (k0 + tl.arange(0, BLOCK_K)[:, None]).to(INDEX_DTYPE) * {{{{stride("{0}", 1)}}}}
    + (m0 + tl.arange(0, ROWS)[None, :]),
    (k0 + tl.arange(0, BLOCK_K)[:, None] < K) & (m0 + tl.arange(0, ROWS)[None, :] < M), 0.0,
).to(tl.float32))"""


@SymbolicGridFn
def _grid(m: int, k: int, meta: dict[str, int], *, cdiv: Size, min: Size) -> tuple[int, int, int]:
    return min(meta["MAX_PROGRAMS"], cdiv(m, meta["ROWS"])), 1, 1


def render_rows(
    choice: Choice,
    m: sympy.Expr,
    k: sympy.Expr,
    outputs: Sequence[Expr],
    leaves: Mapping[Expr, ir.IRNode],
) -> list[ir.TensorBox]:
    """Each output as an (M or 1) by (K, its blocks, or 1) matrix."""
    amax = find(outputs, "amax")
    # As Ascend's compiler reports it: a reduction holds two blocks, and the arithmetic one.
    matrices = sum(Axes.K in expr.axes for expr in (*leaves, *outputs))
    blocks = matrices + 2 * len(find(outputs, *ROW_REDUCTIONS)) + 1
    width = int(k) if k.is_number else None
    if find(outputs, "block_amax"):
        blocks, width = blocks + 2, width and max(width, SPAN)
    by_columns = [x for x in leaves if x.axes == Axes.BOTH and leaves[x].get_stride()[1] != 1]
    config = plan_rows(choice.work.target, width, bool(amax), blocks + len(by_columns))
    if by_columns:  # loads then run across the rows, and stores along them
        config = replace(config, rows=32, k=max(32, config.rows * config.k // 32), whole_row=False)
    config = replace(config, emulated=choice.path.config.emulated)
    kernel = _Kernel(choice, config, m, k, leaves, roots=outputs)
    kernel.emit.loads = {x: _TRANSPOSED_LOAD.format(kernel.emit.inputs[x]) for x in by_columns}
    if amax:
        bits = _amax_bits(kernel, amax[0])
        kernel.emit.known[amax[0]] = kernel.emit.assign(f"{bits}.to(tl.float32, bitcast=True)")
    return _store_outputs(kernel, outputs)


@dataclass
class _Kernel:
    choice: Choice
    config: RowConfig
    m: sympy.Expr
    k: sympy.Expr
    leaves: Mapping[Expr, ir.IRNode]
    roots: Sequence[Expr]

    def __post_init__(self) -> None:
        config, leaves = self.config, self.leaves
        names = {leaf: f"in{number}" for number, leaf in enumerate(find(self.roots, "leaf"))}
        self.inputs = {name: leaves[leaf] for leaf, name in names.items()}
        block = Block("rows", "M", "ROWS", "BLOCK_K", config.whole_row, True, config.emulated)
        self.emit = Emitter(self.choice.work.target, names, block, "v")
        for dim, size in enumerate("MK"):
            self.emit.line(f'{size} = tl.cast({{{{size("grid", {dim})}}}}, tl.int32)')

    def render(self, dtype: torch.dtype, size: list[Any]) -> ir.TensorBox:
        body, functions = self.emit.take(), library(self.choice.work.target)
        output = generate(
            *("rows", _grid, self.choice, self.config, self.k, self.inputs, body, functions, {}),
            layout=ir.FixedLayout(self.choice.work.device, dtype, size),
            mutated_inputs=[x for name, x in self.inputs.items() if name.startswith("out")] or None,
            call_sizes=[self.m, self.k],
            ROWS=self.config.rows,
            BLOCK_K=self.config.k,
        ).output_node()
        epilogues.limit(output, self.choice, tiles=[])
        return output


def _amax_bits(kernel: _Kernel, amax: Expr) -> str:
    """Source text for the largest magnitude of all, as integer bits."""
    config, size = kernel.config, kernel.m * kernel.k
    if size.is_number and size <= _SMALL_MATRIX:
        _scan_rows(kernel.emit, amax, "0, M, ROWS")
        return "tl.max(largest, 0, keep_dims=True)"

    first = replace(kernel, roots=[amax])
    _scan_rows(first.emit, amax, _OWN_ROWS)
    first.emit.line("partial = tl.max(largest, 0)\nprogram = tl.program_id(0) + tl.arange(0, 1)")
    first.emit.line(store_output("'program'", "partial", "program >= 0", "1"))
    partials = first.render(torch.int32, [config.max_programs])
    kernel.inputs["partials"] = ir.ExternKernel.realize_input(partials)
    width = 1 << (config.max_programs - 1).bit_length()
    return f"largest_partial(partials, tl.num_programs(0), {width})"


def _scan_rows(emit: Emitter, amax: Expr, bounds: str) -> None:
    emit.line("largest = tl.zeros((ROWS, 1), tl.int32)")
    with _over_rows(emit, bounds):
        emit.line(f"largest = tl.maximum(largest, magnitude_bits({emit.value(amax.args[0])}))")


@contextlib.contextmanager
def _over_rows(emit: Emitter, bounds: str) -> Iterator[None]:
    with emit.loop(f"for m0 in range({bounds}):"):
        emit.line("rows = (m0 + tl.arange(0, ROWS)[:, None]).to(INDEX_DTYPE)")
        yield


def _store_outputs(kernel: _Kernel, outputs: Sequence[Expr]) -> list[ir.TensorBox]:
    """A template returns one tensor, so the FP8 data is that one and the rest are written to."""
    emit, device = kernel.emit, kernel.choice.work.device
    main = next(i for i, x in enumerate(outputs) if x.dtype.itemsize == 1 and Axes.K in x.axes)
    results: dict[int, Any] = {}
    stored = [
        torch.uint8 if emit.block.emulated and x.dtype in FP8_MAX else x.dtype for x in outputs
    ]
    for i, expr in enumerate(outputs):
        if i != main:
            along_k = {Axes.K: kernel.k, Axes.BLOCKS: CeilDiv(kernel.k, SPAN), Axes.NONE: 1}
            size = [kernel.m if Axes.ROWS in expr.axes else 1, along_k[expr.axes & Axes.K]]
            results[i] = lowering.empty_strided(size, None, dtype=stored[i], device=device)
            kernel.inputs[f"out{i}"] = ir.ExternKernel.realize_input(results[i])

    def store(i: int, address: str, mask: str) -> None:
        value = f"{emit.value(outputs[i])}.to({triton_type(stored[i])})"
        emit.line(f"tl.store(out{i} + {address}, {value}, {mask})")

    with _over_rows(emit, _OWN_ROWS):
        emit.prepare(*outputs)
        for i in results:
            if not outputs[i].axes & Axes.K:
                store(i, "rows", "rows < M" if outputs[i].axes else "rows < 1")
        with emit.over_k():
            for i in results:
                if Axes.K in outputs[i].axes:
                    store(i, "rows * K + k", "inside")
                elif Axes.BLOCKS in outputs[i].axes:
                    first = "0" if kernel.config.whole_row else f"k0 // {SPAN}"
                    emit.line(f"span = {first} + tl.arange(0, BLOCK_K // {SPAN})[None, :]")
                    emit.line(f"spans = tl.cdiv(K, {SPAN})")
                    store(i, "rows * spans + span", "(rows < M) & (span < spans)")
            emit.line(f"data = {emit.value(outputs[main])}\nidx_m = rows\nidx_n = k")
            emit.line(store_output("'idx_m', 'idx_n'", "data", "inside", "'ROWS', 'BLOCK_K'"))
    results[main] = kernel.render(stored[main], [kernel.m, kernel.k])
    for i, expr in enumerate(outputs):
        if stored[i] != expr.dtype:
            results[i] = ir.TensorBox(buffers.reinterpreted(results[i], expr.dtype))
    return [results[i] for i in range(len(outputs))]
