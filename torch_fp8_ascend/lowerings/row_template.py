"""Expressions over the rows of a matrix as an Inductor template, with any number of outputs."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import sympy
import torch
from torch._inductor import ir
from torch._inductor.select_algorithm import SymbolicGridFn

from torch_fp8_ascend.backends.planner import plan_rows
from torch_fp8_ascend.kernels.config import RowConfig
from torch_fp8_ascend.lowerings import epilogues
from torch_fp8_ascend.lowerings.emit import Block, Emitter, library
from torch_fp8_ascend.lowerings.expressions import ROW_REDUCTIONS, Axes, Expr, find
from torch_fp8_ascend.lowerings.outputs import Outputs
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.lowerings.template import Size, generate, store_output

# Up to this many elements, every program finds a tensorwise amax for itself, which saves a launch.
_SMALL_MATRIX = 32768
# Indexing it as (rows, K) instead takes five times the UB.
_TRANSPOSED_LOAD = """tl.trans(tl.load(
    {name} + {k}.to(INDEX_DTYPE) * {{{{stride("{name}", 1)}}}} + {m}, ({k} < K) & ({m} < M), 0.0
).to(tl.float32))"""


@dataclass(frozen=True)
class Rows:
    """What a kernel computes over an (M, K) matrix."""

    m: sympy.Expr
    k: sympy.Expr
    span: int
    outputs: Sequence[Expr]
    leaves: Mapping[Expr, ir.IRNode]


@SymbolicGridFn
def _grid(
    m: int, k: int, meta: dict[str, int], *, cdiv: Size, min: Size, max: Size
) -> tuple[int, int, int]:
    down_columns = cdiv(k, meta["COLUMNS"]) if meta["COLUMNS"] else 0
    return min(meta["MAX_PROGRAMS"], max(cdiv(m, meta["ROWS"]), down_columns)), 1, 1


def render_rows(choice: Choice, rows: Rows) -> list[ir.TensorBox]:
    """Each output as an (M or 1) by (K, its blocks, or 1) matrix."""
    kernel = Kernel(choice, _plan(choice, rows), rows)
    if amax := find(rows.outputs, "amax"):
        bits = _amax_bits(kernel, amax[0])
        kernel.emit.known[amax[0]] = kernel.emit.assign(f"{bits}.to(tl.float32, bitcast=True)")
    outputs = _store_outputs(kernel)
    return outputs.results(kernel.render(outputs.layout, outputs.written))


def render_both_axes(choice: Choice, rows: Rows, columns: Rows) -> list[ir.TensorBox]:
    """The outputs of both, from one launch. The second pass finds the matrix in L2."""
    first, second = (
        Kernel(choice, _plan(choice, x), x, is_transposed=x is columns) for x in (rows, columns)
    )
    along, down = _store_outputs(first), _store_outputs(second)
    first.emit.line(second.emit.take())
    first.inputs |= second.inputs
    main = first.render(along.layout, along.written | down.written, second.config.rows)
    return along.results(main) + down.results(None)


def _plan(choice: Choice, rows: Rows) -> RowConfig:
    # As Ascend's compiler reports it: a reduction holds two blocks, and the arithmetic one.
    matrices = sum(Axes.K in expr.axes for expr in (*rows.leaves, *rows.outputs))
    blocks = matrices + 2 * len(find(rows.outputs, *ROW_REDUCTIONS)) + 1
    width = int(rows.k) if rows.k.is_number else None
    if find(rows.outputs, "block_amax"):
        blocks, width = blocks + 2, width and max(width, 128)
    by_columns, is_tensorwise = _by_columns(rows), bool(find(rows.outputs, "amax"))
    config = plan_rows(choice.work.target, width, is_tensorwise, blocks + len(by_columns))
    if by_columns:  # loads then run across the rows, and stores along them
        step = min(config.rows * config.k, choice.work.target.vector.longest_step)
        config = replace(config, rows=32, k=max(32, step // 32), whole_row=False)
    return replace(config, emulated=choice.path.config.emulated)


def _by_columns(rows: Rows) -> list[Expr]:
    return [x for x, at in rows.leaves.items() if x.axes == Axes.BOTH and at.get_stride()[1] != 1]


@dataclass
class Kernel:
    choice: Choice
    config: RowConfig
    rows: Rows
    is_transposed: bool = False  # it is the second pass of another kernel, whose K is its M

    def __post_init__(self) -> None:
        config, self.prefix = self.config, "t" * self.is_transposed
        leaves = find(self.rows.outputs, "leaf")
        names = {leaf: f"{self.prefix}in{number}" for number, leaf in enumerate(leaves)}
        self.inputs = {name: self.rows.leaves[leaf] for leaf, name in names.items()}
        sizes = str(config.rows), str(config.k)
        block = Block("rows", "M", *sizes, config.whole_row, self.rows.span, config.emulated)
        self.emit = Emitter(self.choice.work.target, names, block, f"{self.prefix}v")
        m, k = (
            f"(m0 + tl.arange(0, {sizes[0]})[None, :])",
            f"(k0 + tl.arange(0, {sizes[1]})[:, None])",
        )
        for leaf in set(leaves).intersection(_by_columns(self.rows)):
            self.emit.loads[leaf] = _TRANSPOSED_LOAD.format(name=names[leaf], m=m, k=k)
        for dim, size in enumerate("KM" if self.is_transposed else "MK"):
            self.emit.line(f'{size} = tl.cast({{{{size("grid", {dim})}}}}, tl.int32)')

    def outputs(self, exprs: Sequence[Expr]) -> Outputs:
        rows, where = self.rows, (self.choice.work.device, self.config.emulated)
        return Outputs(exprs, rows.m, rows.k, rows.span, *where, guest=self.prefix)

    def render(
        self, layout: ir.Layout, written: Mapping[str, ir.IRNode], columns: int = 0
    ) -> ir.TensorBox:
        """`columns` is how many a program takes at a time, if it also shares those out."""
        body, functions = self.emit.take(), library(self.choice.work.target)
        output = generate(
            *("rows", _grid, self.choice, self.config, self.rows.k, {**self.inputs, **written}),
            *(body, functions, {}),
            layout=layout,
            mutated_inputs=list(written.values()) or None,
            call_sizes=[self.rows.m, self.rows.k],
            ROWS=self.config.rows,
            COLUMNS=columns,
            BLOCK_K=self.config.k,
        ).output_node()
        epilogues.limit(output, self.choice, tiles=[])
        return output


def _amax_bits(kernel: Kernel, amax: Expr) -> str:
    """Source text for the largest magnitude of all, as integer bits."""
    config, size = kernel.config, kernel.rows.m * kernel.rows.k
    if size.is_number and size <= _SMALL_MATRIX:
        _scan_rows(kernel.emit, amax, is_shared=False)
        return "tl.max(largest, 0, keep_dims=True)"

    first = replace(kernel, rows=replace(kernel.rows, outputs=[amax]))
    _scan_rows(first.emit, amax, is_shared=True)
    first.emit.line("partial = tl.max(largest, 0)\nprogram = tl.program_id(0) + tl.arange(0, 1)")
    first.emit.line(store_output("'program'", "partial", "program >= 0", "1"))
    layout = ir.FixedLayout(kernel.choice.work.device, torch.int32, [config.max_programs])
    kernel.inputs["partials"] = ir.ExternKernel.realize_input(first.render(layout, {}))
    width = 1 << (config.max_programs - 1).bit_length()
    return f"largest_partial(partials, tl.num_programs(0), {width})"


def _scan_rows(emit: Emitter, amax: Expr, is_shared: bool) -> None:
    emit.line(f"largest = tl.zeros(({emit.block.height}, 1), tl.int32)")
    with _over_rows(emit, is_shared):
        emit.line(f"largest = tl.maximum(largest, magnitude_bits({emit.value(amax.args[0])}))")


@contextlib.contextmanager
def _over_rows(emit: Emitter, is_shared: bool = True) -> Iterator[None]:
    step = emit.block.height
    own = f"tl.program_id(0) * {step}, M, tl.num_programs(0) * {step}"
    with emit.loop(f"for m0 in range({own if is_shared else f'0, M, {step}'}):"):
        emit.line(f"rows = (m0 + tl.arange(0, {step})[:, None]).to(INDEX_DTYPE)")
        yield


def _store_outputs(kernel: Kernel) -> Outputs:
    emit, outputs = kernel.emit, kernel.outputs(kernel.rows.outputs)
    with _over_rows(emit):
        emit.prepare(*outputs.exprs)
        outputs.store_per_row(emit)
        with emit.over_k():
            outputs.store_block(emit, "0" if kernel.config.whole_row else "k0")
    return outputs
