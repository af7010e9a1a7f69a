"""Edits to the graph that the fusions share."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import ir, lowering
from torch._inductor.virtualized import V
from torch.fx import Node

from torch_fp8_ascend.lowerings import buffers
from torch_fp8_ascend.lowerings.expressions import Axes, Expr
from torch_fp8_ascend.lowerings.fusion.axes import Labels, lies_in_rows, rows_then_k

CONVERT = torch.ops.prims.convert_element_type.default


def insert_op(before: Node, op: Any, *args: Any, **kwargs: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    values = torch.fx.map_arg((args, kwargs), lambda arg: arg.meta["val"])
    with V.fake_mode:
        node.meta["val"] = op(*values[0], **values[1])
    return node


def insert_lowering(
    before: Node, lower: Callable[..., Any], args: Sequence[Any], value: Any
) -> Node:
    """A node that Inductor lowers by calling `lower`, with no entry in its tables."""

    @functools.wraps(lower)
    def target(*inputs: Any) -> Any:
        # Inductor also runs the body of a torch.cond, or of a nested region, on fake tensors.
        return value if any(isinstance(x, torch.Tensor) for x in inputs) else lower(*inputs)

    vars(target).update(
        _inductor_lowering_function=True,
        _inductor_lowering_output_metadata_fn=target,  # torch 2.14 asks this way
    )
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, tuple(args))
    node.meta["val"] = value
    return node


def replace(old: Node, new: Node) -> None:
    """Also erases the code that this leaves dead, with no sweep of the whole graph."""
    old.replace_all_uses_with(new)
    pending = [old]
    while pending:
        if not (node := pending.pop()).users and not node._erased and not node.is_impure():
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def replace_all(
    nodes: Sequence[Node], before: Node, lower: Callable[..., Any], args: Sequence[Any]
) -> Node:
    """By one node, which gives the values of all of them."""
    new = insert_lowering(before, lower, args, [node.meta["val"] for node in nodes])
    for index, node in enumerate(nodes):
        replace(node, insert_op(new.next, operator.getitem, new, index))
    return new


def load_leaves(
    leaves: Sequence[Expr], tensors: Sequence[ir.TensorBox], k: Any
) -> dict[Expr, ir.IRNode]:
    """Each leaf in memory, as a (rows, K) matrix that lies as it was traced, or as a vector."""
    loaded = {}
    for leaf, tensor in zip(leaves, tensors, strict=True):
        node, labels = leaf.value
        if Axes.K in leaf.axes:
            k_last = lowering.permute(tensor, rows_then_k(labels))
            flat = lowering.view(k_last, [-1, buffers.as_sympy(k)])
            loaded[leaf] = buffers.rows_by_k(flat, 1, lies_in_rows(node.meta["val"], labels))
        else:
            loaded[leaf] = buffers.vector(tensor)
    return loaded


def as_node_shape(matrix: ir.TensorBox, node: Node, labels: Labels) -> ir.TensorBox:
    order = rows_then_k(labels)
    shape = [buffers.as_sympy(node.meta["val"].shape[dim]) for dim in order]
    return lowering.permute(lowering.view(matrix, shape), [*map(order.index, sorted(order))])
