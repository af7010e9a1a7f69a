"""A quantisation chain read from the graph, and what taking it over would cost."""

import functools
import operator
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import lowering
from torch._inductor.utils import is_view
from torch._ops import OpOverload
from torch.fx import Node

from torch_fp8_ascend.lowerings.epilogues import is_pointwise
from torch_fp8_ascend.lowerings.expressions import Axes, Expr, find
from torch_fp8_ascend.lowerings.fusion import rewriting
from torch_fp8_ascend.lowerings.fusion.axes import Labels, Matrix, lies_in_columns, lies_in_rows
from torch_fp8_ascend.lowerings.fusion.reader import RESHAPES, Reader, packet
from torch_fp8_ascend.ops.schemas import BINDERS
from torch_fp8_ascend.scaling.formats import WIDE_DTYPES

aten = torch.ops.aten
Root = tuple[Node, Labels]

# Ops whose lowerings always leave their result in memory, besides those that have no lowering.
_STORING = (aten.mm, aten.addmm, aten.bmm, aten.convolution, *(op.overloadpacket for op in BINDERS))
_MAXIMA = (aten.amax, aten.max)


@dataclass
class Chain:
    matrix: Matrix
    device: torch.device
    roots: list[Expr]
    interior: dict[Node, tuple[Labels, Expr]]

    @functools.cached_property
    def leaves(self) -> list[Expr]:
        return find(self.roots, "leaf")

    @property
    def sources(self) -> set[Root]:
        """What the leaves that vary along K stand for."""
        return {leaf.value for leaf in self.leaves if Axes.K in leaf.axes}

    def has(self, *ops: str) -> bool:
        return bool(find(self.roots, *ops))

    def is_loadable(self, by_columns: bool = False) -> bool:
        def loadable(node: Node, labels: Labels) -> bool:
            value = node.meta["val"]
            by_value = value.is_cpu and value.dim() == 0  # as Inductor passes these
            lies = lies_in_rows(value, labels) or (by_columns and lies_in_columns(value, labels))
            return value.dtype in WIDE_DTYPES and not by_value and lies

        return all(loadable(*leaf.value) for leaf in self.leaves)

    def is_cast(self, by_columns: bool = False) -> bool:
        data = self.roots[0]
        return data.op == "convert" and Axes.K in data.axes and self.is_loadable(by_columns)

    def down_columns(self) -> list[Node]:
        """On an NPU, the matrices whose magnitudes are reduced across their rows in memory.

        With a dynamic size, torch_npu writes a broken kernel for that and a transposing cast.
        """
        if self.device.type != "npu" or self.has("amax", "block_amax"):
            return []
        return [
            source
            for node, (labels, _) in self.interior.items()
            if packet(node) is aten.abs
            for source in node.all_input_nodes
            if lies_in_columns(source.meta["val"], labels)
        ]

    def launches_for_leaves(self) -> int:
        """Kernels needed only to put leaves in memory, which stock Inductor might inline."""
        sources = {viewed_node(leaf.value[0]) for leaf in self.leaves}
        return sum(not is_stored(node) for node in sources)

    def used_outside(self, besides: Callable[[Node], bool] = lambda user: False) -> list[Node]:
        """Nodes that other code reads, and that it could not recompute from a leaf for nothing."""
        return [
            node
            for node, (_, expr) in self.interior.items()
            if not is_free(expr)
            and any(self._is_outside(user) and not besides(user) for user in node.users)
        ]

    def first_reader(self, nodes: Sequence[Node]) -> Node:
        return min(user for node in nodes for user in node.users if self._is_outside(user))

    def buffer_for(self, node: Node) -> tuple[Expr, Node | None]:
        """Equal values share one, unless the caller or a later in-place op may write to it."""
        base = viewed_node(node)
        return self.interior[node][1], None if self._is_only_read(base) else base

    def outputs_for(self, nodes: Sequence[Node]) -> tuple[list[Expr], Callable[..., list[Any]]]:
        """What a kernel must store, and what makes the nodes' values of those matrices."""
        keys = list(map(self.buffer_for, nodes))
        distinct = list(dict.fromkeys(keys))

        def shaped(matrices: Sequence[Any]) -> list[Any]:
            return [
                rewriting.as_node_shape(matrices[distinct.index(key)], node, self.interior[node][0])
                for node, key in zip(nodes, keys, strict=True)
            ]

        return [expr for expr, _ in distinct], shaped

    def is_differentiated_maximum(self, node: Node) -> bool:
        """Its gradient compares it with values that Inductor recomputes, to other last bits."""
        maxima = find([self.interior[node][1]], "row_amax") if packet(node) in _MAXIMA else []
        output: Any = node.graph.output_node()
        if output not in node.users or all(is_free(x.args[0]) for x in maxima):
            return False
        places = {index for index, result in enumerate(output.args[0]) if result is node}
        saved = places - set(output.meta.get("user_visible_output_idxs", places))
        return bool(saved) and len(places) + sum(map(self._is_outside, node.users)) > 2

    def shares_a_pass(self) -> bool:
        """Whether training's second amax or transposed copy is near: Inductor joins those."""
        sources = [leaf.value[0] for leaf in self.leaves if leaf.axes == Axes.BOTH]
        transposes = [
            user for node in self.interior for user in node.users if packet(user) is aten.permute
        ]
        copies = [user for node in transposes for user in node.users if packet(user) is aten.clone]
        return any(map(self._reaches_other_maximum, sources)) or any(map(self._is_outside, copies))

    def _is_only_read(self, node: Node) -> bool:
        return all(
            self._is_only_read(user)
            if is_alias(user)
            else user in self.interior or is_gemm(user) or is_elementwise(user)
            for user in node.users
        )

    def _is_outside(self, user: Node) -> bool:
        if isinstance(user.meta.get("val"), (tuple, list)) and user.op != "output" and user.users:
            return any(item not in self.interior for item in user.users)
        return user not in self.interior

    def _reaches_other_maximum(self, node: Node) -> bool:
        return any(
            self._is_outside(user) if packet(user) in _MAXIMA else self._reaches_other_maximum(user)
            for user in node.users
            if packet(user)
            in (*_MAXIMA, *RESHAPES, aten.permute, aten.abs, torch.ops.prims.convert_element_type)
        )


def read_chain(
    matrix: Matrix,
    roots: Sequence[Root],
    to_cut: Callable[[Chain], Sequence[Node]],
    cuts: set[Node] | None = None,
) -> Chain:
    """Reads back from the roots, and again while `to_cut` adds nodes that must become leaves."""
    cuts, device = set() if cuts is None else cuts, roots[0][0].meta["val"].device
    while True:
        reader = Reader(matrix, device, cuts)
        exprs = [reader.read(*root) for root in roots]
        chain = Chain(matrix, device, exprs, reader.interior([node for node, _ in roots], exprs))
        if cuts.issuperset(more := to_cut(chain)):
            return chain
        cuts.update(more)


def is_stored(node: Node) -> bool:
    """Whether the result is in memory whatever we do."""
    return (
        node.op != "call_function"
        or any(user.op == "output" for user in node.users)
        or packet(node) in _STORING
        or node.target in lowering.fallbacks
        or node.target not in lowering.lowerings  # as are our fused nodes
    )


def is_gemm(node: Node) -> bool:
    return node.target in BINDERS or "fp8_ascend_gemm" in node.meta


def follows_gemm(node: Node, through_slices: bool = False) -> bool:
    """Whether only reshapes and pointwise ops lie between a GEMM and this node."""
    seen, pending = set(), deque([node])
    while pending:
        node = pending.popleft()  # nearest first: a residual leads back through every layer
        if is_gemm(node):
            return True
        moves_nothing = is_alias(node) if through_slices else packet(node) in RESHAPES
        if node not in seen and (moves_nothing or is_elementwise(node)):
            seen.add(node)
            pending.extend(node.all_input_nodes)
    return False


def is_elementwise(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and is_pointwise(node.target)


def is_alias(node: Node) -> bool:
    op = node.target
    return op is operator.getitem or (isinstance(op, OpOverload) and is_view(op))


def data_and_scale(quantize: Node) -> list[Node]:
    """The two results of a node of our op, or none if the graph does not use both."""
    items = {x.args[1]: x for x in quantize.users if x.target is operator.getitem}
    return [items[0], items[1]] if items.keys() == {0, 1} else []


def viewed_node(node: Node) -> Node:
    """The node whose memory this one looks at."""
    while is_alias(node):
        node = node.all_input_nodes[0]
    return node


def is_free(expr: Expr) -> bool:
    while expr.op in ("abs", "convert") and expr.dtype.itemsize > 1:
        expr = expr.args[0]
    return expr.op in ("leaf", "constant")
