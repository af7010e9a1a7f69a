"""Describes what Inductor would fuse after a template, and lets the chip decide on it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.dependencies import MemoryDep
from torch._inductor.utils import is_view, sympy_product
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fp8_ascend.backends.request import FusedWork
from torch_fp8_ascend.kernels.config import Tile
from torch_fp8_ascend.lowerings import recovery

_LIGHT_OPS = FusedWork.SIMPLE_OPS | {"clamp_max", "clamp_min", "clone", "convert_element_type"}
_LONGEST_EPILOGUE = 64  # nodes. A residual stream would lead through the whole graph.


@dataclass(frozen=True)
class _Room:
    choice: recovery.Choice
    tiles: Sequence[Tile]  # that the template may have; with none, nothing is fused
    rows: sympy.Expr
    columns: sympy.Expr


def may_follow(node: torch.fx.Node) -> bool:
    """Whether a pointwise op consumes this node, so that its tile should leave room for one."""
    return any(
        may_follow(user) if is_view(user.target) else is_pointwise(user.target)
        for user in node.users
        if isinstance(user.target, torch._ops.OpOverload)
    )


def saves_pass(node: torch.fx.Node) -> bool:
    """Whether light work follows this node, which would otherwise be a kernel of its own.

    It would not be if a reduction reads it, or if it takes only a part of the result. A function
    such as GELU is not light: it takes longer while the matrix unit waits than in a pass.
    """
    size, pending, found = node.meta["val"].numel(), [node], {node}
    while pending and len(found) < _LONGEST_EPILOGUE:
        for user in pending.pop().users.keys() - found:
            if not isinstance(op := user.target, torch._ops.OpOverload):
                continue
            if torch.Tag.reduction in op.tags or op.namespace == "fp8_ascend":
                return False
            if is_pointwise(op) and op.overloadpacket.__name__ not in _LIGHT_OPS:
                return False
            if is_view(op) or is_pointwise(op):
                value = user.meta["val"]
                if isinstance(value, list) or not statically_known_true(value.numel() == size):
                    return False
                found.add(user)
                pending.append(user)
    return not pending and may_follow(node)


def is_pointwise(op: torch._ops.OpOverload) -> bool:
    return torch.Tag.pointwise in op.tags or op is torch.ops.prims.convert_element_type.default


def limit(output: ir.TensorBox, choice: recovery.Choice, tiles: Sequence[Tile]) -> None:
    buffer: Any = ir.as_storage_and_layout(output, freeze=False)[0].data
    buffer.fp8_ascend_room = _Room(choice, tiles, output.get_size()[0], output.get_size()[-1])


def can_fuse(
    stock: Callable[..., bool], scheduler: Any, first: Any, second: Any, *args: Any, **kwargs: Any
) -> bool:
    room = getattr(first.get_template_node(), "fp8_ascend_room", None)
    if room is None:
        return stock(scheduler, first, second, *args, **kwargs)
    nodes = [*first.get_nodes(), *second.get_nodes()]
    if not room.tiles or second.is_reduction() or not all(hasattr(x, "_body") for x in nodes[1:]):
        return False
    # torch 2.11 sees no shared data, and so no gain, when a reshape lies between the two.
    with config.patch(aggressive_fusion=bool(first.get_operation_names() & second.ancestors)):
        if not stock(scheduler, first, second, *args, **kwargs):
            return False
    target, work = room.choice.work.target, _describe(nodes, room)
    fits = all(target.admits(tile, work) for tile in room.tiles)
    return fits and recovery.claim_epilogue(room.choice)


def _describe(nodes: Sequence[Any], room: _Room) -> FusedWork:
    """`nodes` are the template and then everything that would be fused after it."""
    epilogue, inside = nodes[1:], {node.get_name() for node in nodes}
    produced = {name for node in nodes for name in node.get_buffer_names()}
    # Other dependencies only order the nodes.
    reads = {x for node in epilogue for x in node.read_writes.reads if isinstance(x, MemoryDep)}
    writes = {x for node in epilogue for x in node.read_writes.writes if isinstance(x, MemoryDep)}
    loads = {dep: _tile_strides(dep, room) for dep in reads if dep.name not in produced}
    accesses = [*loads.values(), *(_tile_strides(dep, room) for dep in writes)]
    indices = (index for node in epilogue for index in node.read_writes.index_exprs)
    stored = [
        buffer.get_name()
        for node in nodes
        for buffer in node.get_outputs()
        if any(user.get_name() not in inside for user in buffer.users)
    ]
    # A gather has no strides, and counts as a whole tile.
    tiles = [dep.name for dep, strides in loads.items() if all(strides or ())]
    vectors = [dep.name for dep, strides in loads.items() if not all(strides or ())]
    return FusedWork(
        sum((Counter(node._body.op_counts) for node in epilogue), Counter()),
        list(map(V.graph.get_dtype, tiles + stored)),
        list(map(V.graph.get_dtype, vectors)),
        along_rows=all(x and (x[1] == 1 or x in ((0, 0), (1, 0))) for x in accesses)
        and all(_tile_strides(index, room) for index in indices),
    )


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
