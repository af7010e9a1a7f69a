"""Replaces a chain of amax, scale and cast by one kernel, or two for a large tensorwise amax."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch._inductor.pattern_matcher import stable_topological_sort
from torch.fx import Node

from torch_fp8_ascend.lowerings import buffers, routing
from torch_fp8_ascend.lowerings.expressions import REDUCTIONS, Axes, Expr, find
from torch_fp8_ascend.lowerings.fusion import chains, rewriting
from torch_fp8_ascend.lowerings.fusion.axes import equal, union
from torch_fp8_ascend.lowerings.fusion.chains import Chain
from torch_fp8_ascend.lowerings.fusion.gemms import Site, is_cast
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.lowerings.routing import CompiledQuantizer
from torch_fp8_ascend.lowerings.row_template import render_rows
from torch_fp8_ascend.runtime import record

# Of matrices loaded and stored, and of reductions: each takes a block of the 950's UB.
_MAX_BLOCKS = 8
# GEMMs that quantise the same thing, such as Q, K and V, come close together.
_NEIGHBOURS = 8
_MAXIMA = ("row_amax", "block_amax")


def fuse(operands: Sequence[tuple[Site, str]]) -> None:
    """Each operand is a GEMM and "a" or "b". Those that quantise the same thing share a kernel."""
    remaining = list(operands)
    while remaining:
        first = _read(remaining[:1])
        group = [remaining.pop(0)]
        if not is_cast(first) or not first.has(*_MAXIMA):
            continue
        for other in remaining[:_NEIGHBOURS]:
            if _sources(_read([other])) == _sources(first) and _same_matrix(other, first):
                group.append(other)
                remaining.remove(other)
        chain = _read(group)
        if _is_worth_it(chain):
            site, side = group[0]
            operand, sizes = getattr(site.gemm, side), str((chain.matrix.rows, chain.matrix.k))
            choice = routing.choose(CompiledQuantizer(site.target, site.device, operand, sizes))
            if choice.path.config:
                _replace(chain, site, choice)
                for each, name in group:
                    each.quantized.add(name)


def _read(operands: Sequence[tuple[Site, str]]) -> Chain:
    sides = [site.side(name) for site, name in operands]
    return chains.read_chain(sides[0][0], [root for side in sides for root in side[1:]], _to_cut)


def _sources(chain: Chain) -> set[Any]:
    return {leaf.value for leaf in chain.leaves if Axes.K in leaf.axes}


def _same_matrix(operand: tuple[Site, str], chain: Chain) -> bool:
    matrix = operand[0].side(operand[1])[0]
    same_size = equal(matrix.rows, chain.matrix.rows) and equal(matrix.k, chain.matrix.k)
    return same_size and matrix.blocked == chain.matrix.blocked


def _to_cut(chain: Chain) -> list[Node]:
    """Results that the kernel cannot give: not per row, or needed to make one of its own inputs."""
    upstream = _ancestors([leaf.value[0] for leaf in chain.leaves], chain)
    cuts = []
    for node in chain.used_outside():
        expr = chain.interior[node][1]
        from_matrix = any(Axes.K in leaf.axes for leaf in find([expr], "leaf"))
        unstorable = not expr.dtype.is_floating_point or expr.dtype.itemsize > 4
        partial = expr.axes in (Axes.K, Axes.BLOCKS) and not equal(chain.matrix.rows, 1)
        spread = expr.axes & Axes.K != union(chain.interior[node][0]) & Axes.K
        if node in upstream or not from_matrix or unstorable or partial or spread:
            cuts.append(node)
    return cuts


def _ancestors(nodes: Sequence[Node], chain: Chain) -> set[Node]:
    found: set[Node] = set()
    if not chain.interior:
        return found
    pending, first = list(nodes), min(chain.interior)  # nothing before it can be in the chain
    while pending:
        node = pending.pop()
        if node not in found and not node < first:
            found.add(node)
            pending.extend(node.all_input_nodes)
    return found


def _is_worth_it(chain: Chain) -> bool:
    outputs = [expr for expr, _ in set(map(chain.buffer_for, chain.used_outside()))]
    blocks = sum(Axes.K in expr.axes for expr in (*chain.leaves, *outputs))
    return (
        is_cast(chain)
        and chain.has(*_MAXIMA)
        and len(find(chain.roots, "amax")) <= 1
        and max(blocks, len(find(chain.roots, *REDUCTIONS))) <= _MAX_BLOCKS
        and chain.launches_for_leaves() == 0
        and not chain.shares_a_pass()
    )


def _replace(chain: Chain, site: Site, choice: Choice) -> None:
    nodes, leaves, interior = chain.used_outside(), chain.leaves, chain.interior
    keys = list(map(chain.buffer_for, nodes))
    distinct = list(dict.fromkeys(keys))

    def fused_quantize(*tensors: Any) -> list[Any]:
        sizes = buffers.as_sympy(chain.matrix.rows), buffers.as_sympy(chain.matrix.k)
        outputs: list[Expr] = [expr for expr, _ in distinct]
        loaded = rewriting.load_leaves(leaves, tensors, chain.matrix.k)
        results = render_rows(choice, *sizes, outputs, loaded)
        return [
            rewriting.as_node_shape(results[distinct.index(key)], node, interior[node][0])
            for node, key in zip(nodes, keys, strict=True)
        ]

    graph, values = site.node.graph, [node.meta["val"] for node in nodes]
    inputs = [leaf.value[0] for leaf in leaves]
    fused = rewriting.insert_lowering(site.node, fused_quantize, inputs, values)
    fused.meta.update(original_aten=torch.ops.fp8_ascend.quantize.default)
    for index, node in enumerate(nodes):
        item = rewriting.insert_op(site.node, operator.getitem, fused, index)
        node.replace_all_uses_with(item)
    stable_topological_sort(graph)
    graph.eliminate_dead_code()
    recipe = "tensorwise" if chain.has("amax") else "1x128" if chain.matrix.blocked else "rowwise"
    record.note(site.node.target, recipe, "fusion", "amax, scale and cast became our own kernel")
