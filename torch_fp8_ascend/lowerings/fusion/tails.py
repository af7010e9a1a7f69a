"""Finds what might join the GEMMs before it: a cast in blocks, or the meeting of two results."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_fp8_ascend.lowerings.expressions import Axes
from torch_fp8_ascend.lowerings.fusion import chains
from torch_fp8_ascend.lowerings.fusion.axes import Matrix, Unreadable, equal
from torch_fp8_ascend.lowerings.fusion.chains import Root
from torch_fp8_ascend.lowerings.fusion.reader import QUANTIZE, RESHAPES, packet
from torch_fp8_ascend.lowerings.fusion.sites import Site

aten, _CAST = torch.ops.aten, torch.ops.fp8_ascend.cast
_ON_THE_WAY = (*RESHAPES, aten.amax, aten.max, QUANTIZE.overloadpacket, _CAST)
# A GEMM, and the column at which a view of its result starts.
Origin = tuple[Site, str]


class Candidate(NamedTuple):
    producers: list[Site]  # in the graph's order
    matrix: Matrix
    roots: Sequence[Root]


def candidates(graph: torch.fx.Graph, sites: Sequence[Site]) -> Iterator[Candidate]:
    """Casts come first, since each takes in any meeting before it. The graph may change between."""
    origins = _origins(graph, sites)

    def producers(node: Node) -> list[Site]:
        found = {site for site, _ in origins.get(node, ()) if not (site.layer or site.node._erased)}
        return [] if node._erased else sorted(found, key=lambda site: site.node)

    for node in graph.find_nodes(op="call_function", target=QUANTIZE):
        if node.args[1] in ("1x128", "1x32") and (found := producers(node)):
            yield from _attempt(_of_the_op, found, node)
    for site in sites:  # here a user has spelled the cast out
        if site.gemm.span == 128 and site.has_chain("a") and not site.node._erased:
            matrix, *roots = site.side("a")
            if matrix.span and (found := producers(site.call.a)):
                yield Candidate(found, matrix, roots)
    for node, own in origins.items():
        is_first = all(len(origins.get(x, ())) < 2 for x in node.all_input_nodes)
        if len(own) == 2 and is_first and chains.is_elementwise(node) and not node._erased:
            for last in dict.fromkeys([_narrowest_after(node), node]):
                if found := producers(node):
                    yield from _attempt(_of_a_matrix, found, last)


def _origins(graph: torch.fx.Graph, sites: Sequence[Site]) -> dict[Node, set[Origin]]:
    """For each node, the one or two results that reach it through work that an epilogue can do."""
    by_node = {site.node: site for site in sites if not site.gemm.groups}
    origins: dict[Node, set[Origin]] = {}
    for node in graph.nodes:
        value, found = node.meta.get("val"), set()
        if (site := by_node.get(chains.viewed_node(node))) and isinstance(value, torch.Tensor):
            found = {(site, str(value.storage_offset()))}
        elif chains.is_alias(node) or chains.is_elementwise(node) or packet(node) in _ON_THE_WAY:
            found = found.union(*(origins.get(x, ()) for x in node.all_input_nodes))
        if 0 < len(found) <= 2:
            origins[node] = found
    return origins


def _narrowest_after(node: Node) -> Node:
    """Of the pointwise ops that follow with no other user, the last whose result is narrowest."""
    path = [node]
    while len(users := list(path[-1].users)) == 1:
        goes_on = chains.is_elementwise(users[0]) or packet(users[0]) in (*RESHAPES, _CAST)
        value: Any = users[0].meta.get("val")
        if not (goes_on and isinstance(value, torch.Tensor) and value.dtype.is_floating_point):
            break
        if not (value.dim() and equal(value.shape[-1], node.meta["val"].shape[-1])):
            break
        path += users
    return min(reversed(path), key=lambda x: x.meta["val"].itemsize)


def _attempt(describe: Any, producers: list[Site], node: Node) -> Iterator[Candidate]:
    try:
        yield Candidate(producers, *describe(node))
    except Unreadable:
        return


def _of_a_matrix(node: Node, span: int = 0) -> tuple[Matrix, list[Root]]:
    if not (shape := node.meta["val"].shape):
        raise Unreadable
    matrix = Matrix(math.prod(shape[:-1]), shape[-1], span)
    return matrix, [(node, matrix.of_rows(shape))]


def _of_the_op(node: Any) -> tuple[Matrix, list[Root]]:
    if not (items := chains.data_and_scale(node)):
        raise Unreadable
    matrix, roots = _of_a_matrix(items[0], 32 if node.args[1] == "1x32" else 128)
    shape = items[1].meta["val"].shape
    labels = matrix.of_mx_scale(shape) if matrix.span == 32 else matrix.of_rows(shape, Axes.BLOCKS)
    return matrix, [*roots, (items[1], labels)]
