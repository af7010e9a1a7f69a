"""Bounds what Inductor fuses after a template to what fits in the chip's buffers.

A template has one config, so an epilogue that does not fit or compile would be a hard error.
Whatever this file does not know to be safe runs as a kernel of its own.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import BaseSchedulerNode, Scheduler
from torch._inductor.utils import is_view, sympy_product
from torch._inductor.virtualized import V

_SIMPLE_OPS = frozenset(
    {"constant", "index_expr", "load", "output", "store", "to_dtype", "where"}
    | {"abs", "add", "maximum", "minimum", "mul", "neg", "relu", "square", "sub"}
    | {"eq", "ge", "gt", "le", "lt", "ne", "logical_and", "logical_not", "logical_or"}
    | {"bitwise_and", "bitwise_not", "bitwise_or"}
)
# Ascend keeps the temporaries of these in registers. Others, such as sin, pow and random numbers,
# take whole tiles of UB or do not compile. `make ascend-check` compiles each one listed.
REGISTER_OPS = _SIMPLE_OPS.union(
    {"erf", "exp", "log", "log1p", "reciprocal", "rsqrt", "sigmoid", "sqrt", "tanh", "truediv"}
)
MAX_OPS = 96
_WEIGHED_FUNCTIONS = 6  # a longer chain reuses their registers
_BROADCAST_BYTES = 1  # ample for a scalar or a vector, which is not spread over the tile


@dataclass(frozen=True)
class _Room:
    bytes_per_element: int | None  # for the tiles that it loads and stores; None is no limit
    weight: int | None  # as `_weight` counts it; None is no limit
    rows: sympy.Expr
    columns: sympy.Expr


def may_follow(node: torch.fx.Node) -> bool:
    """Whether a pointwise op consumes this node, so that its tile should leave room for one."""
    return any(
        may_follow(user) if is_view(user.target) else is_pointwise(user.target)
        for user in node.users
        if isinstance(user.target, torch._ops.OpOverload)
    )


def is_pointwise(op: torch._ops.OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags or op is torch.ops.prims.convert_element_type.default


def bound(output: ir.TensorBox, bytes_per_element: int | None, weight: int | None = None) -> None:
    buffer: Any = ir.as_storage_and_layout(output, freeze=False)[0].data
    size = output.get_size()
    buffer.fp8_ascend_room = _Room(bytes_per_element, weight, size[0], size[-1])


def install() -> None:
    stock = Scheduler.can_fuse

    @functools.wraps(stock)
    def can_fuse(self: Scheduler, first: Any, second: Any, *args: Any, **kwargs: Any) -> bool:
        room = getattr(first.get_template_node(), "fp8_ascend_room", None)
        if room is None:
            return stock(self, first, second, *args, **kwargs)
        # torch 2.11 sees no shared data, and so no gain, when a reshape lies between the two.
        consumes = bool(first.get_operation_names() & second.ancestors)
        with config.patch(aggressive_fusion=consumes):
            legal = stock(self, first, second, *args, **kwargs)
        nodes = [*first.get_nodes(), *second.get_nodes()]
        return (
            legal
            and room.bytes_per_element != 0
            and (_is_narrow(nodes) if room.bytes_per_element is None else _fits(nodes, room))
            and (room.weight is None or _weight(nodes, room) <= room.weight)
        )

    Scheduler.can_fuse = can_fuse  # type: ignore[assignment]


def _is_narrow(nodes: Sequence[Any]) -> bool:
    """A large tile of 64-bit elements overflows Hopper's shared memory as it changes layout."""
    accesses = (dep for node in nodes[1:] for dep in node.read_writes.reads_and_writes())
    return all(V.graph.get_dtype(x.name).itemsize < 8 for x in accesses if isinstance(x, MemoryDep))


def _weight(nodes: Sequence[Any], room: _Room) -> int:
    """The bytes moved for an element, counted once more for each function or division."""
    # A broadcast is not counted. A gather has no strides, and counts as a whole tile.
    loads = [x for x in _loads(nodes) if all(_tile_strides(x, room) or ())]
    names = [dep.name for dep in loads] + _stored(nodes)
    functions = sum(
        count
        for node in nodes[1:]
        for op, count in node._body.op_counts.items()
        if op not in _SIMPLE_OPS
    )
    moved = sum(V.graph.get_dtype(name).itemsize for name in names)
    return moved * (1 + min(functions, _WEIGHED_FUNCTIONS))


def _fits(nodes: Sequence[Any], room: _Room) -> bool:
    """`nodes` are the template and then everything that would be fused after it."""
    epilogue = nodes[1:]
    bodies = [getattr(node, "_body", None) for node in epilogue]
    if any(body is None or not REGISTER_OPS.issuperset(body.op_counts) for body in bodies):
        return False
    if sum(count for body in bodies if body for count in body.op_counts.values()) > MAX_OPS:
        return False
    indices = [index for node in epilogue for index in node.read_writes.index_exprs]
    if any(_tile_strides(index, room) is None for index in indices):
        return False

    reads = _loads(nodes)
    writes = {dep for node in epilogue for dep in node.read_writes.writes}
    used = sum(V.graph.get_dtype(name).itemsize for name in _stored(nodes))
    for dep in reads | writes:
        if not isinstance(dep, MemoryDep):
            continue  # it only orders the nodes
        strides = _tile_strides(dep, room)
        if strides is None or (strides[1] != 1 and strides not in ((0, 0), (1, 0))):
            return False  # a gather or a transposed access becomes a scalar loop
        if V.graph.get_dtype(dep.name) == torch.float64:
            return False
        if dep in reads:
            used += V.graph.get_dtype(dep.name).itemsize if all(strides) else _BROADCAST_BYTES
    return used <= (room.bytes_per_element or 0)


def _loads(nodes: Sequence[BaseSchedulerNode]) -> set[MemoryDep]:
    """What the epilogue reads from memory."""
    produced = {name for node in nodes for name in node.get_buffer_names()}
    reads = (dep for node in nodes[1:] for dep in node.read_writes.reads)
    return {dep for dep in reads if isinstance(dep, MemoryDep) and dep.name not in produced}


def _stored(nodes: Sequence[BaseSchedulerNode]) -> list[str]:
    """The buffers that something outside the fused kernel reads."""
    inside = {node.get_name() for node in nodes}
    return [
        buffer.get_name()
        for node in nodes
        for buffer in node.get_outputs()
        if any(user.get_name() not in inside for user in buffer.users)
    ]


def _tile_strides(dep: Any, room: _Room) -> tuple[sympy.Expr, sympy.Expr] | None:
    """An index's steps per row and per column, or None if it needs `//` or `%` of them."""
    equal = V.graph.sizevars.statically_known_equals
    steps = [sympy.expand(dep.index).coeff(variable) for variable in dep.var_names]
    offset = sympy.expand(dep.index - sum(map(sympy.Mul, steps, dep.var_names)))
    if any(
        part.has(*dep.var_names)
        or any(s.name.startswith(("tmp", "indirect")) for s in part.free_symbols)
        for part in (offset, *steps)
    ):
        return None
    # A dependency leaves out the trailing loops that it does not use.
    unused = sympy.cancel(room.rows * room.columns / sympy_product(dep.size))
    runs: list[tuple[sympy.Expr, sympy.Expr]] = []  # (size, step), with nested loops merged
    for size, step in (*zip(dep.size, steps, strict=True), (unused, sympy.S.Zero)):
        if size == 1:
            continue
        if runs and equal(runs[-1][1], size * step):
            size *= runs.pop()[0]
        runs.append((size, step))
    if len(runs) == 2 and equal(runs[1][0], room.columns):
        return runs[0][1], runs[1][1]
    if len(runs) > 1:
        return None
    step = runs[0][1] if runs else sympy.S.Zero
    return step * room.columns, step
