"""Replaces a chain of amax, scale and cast by one kernel, or two for a large tensorwise amax."""

import operator
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch
from torch.fx import Node

from torch_fp8_ascend import backends
from torch_fp8_ascend.lowerings import buffers, routing
from torch_fp8_ascend.lowerings.expressions import REDUCTIONS, Axes, find
from torch_fp8_ascend.lowerings.fusion import chains, rewriting
from torch_fp8_ascend.lowerings.fusion.axes import Matrix, equal, union
from torch_fp8_ascend.lowerings.fusion.chains import Chain
from torch_fp8_ascend.lowerings.fusion.gemms import Site
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.lowerings.row_template import render_rows
from torch_fp8_ascend.runtime import record
from torch_fp8_ascend.scaling.describe import Operand
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.recipes import Recipe

# Of matrices loaded and stored, and of reductions: each takes a block of the 950's UB.
_MAX_BLOCKS = 8
# GEMMs that quantise the same thing, such as Q, K and V, come close together.
_NEIGHBOURS = 8


def fuse(operands: Iterable[tuple[Site, str]]) -> None:
    """Each operand is a GEMM and "a" or "b". Those that quantise the same thing share a kernel."""
    remaining = deque(operands)
    while remaining:
        group = [remaining.popleft()]
        if not _fits(first := _read(group)):
            continue
        for site, name in list(islice(remaining, _NEIGHBOURS)):
            other = _read([(site, name)]) if site.side(name)[0] == first.matrix else None
            if other and other.sources == first.sources:
                group.append((site, name))
                remaining.remove((site, name))
        if _take(_read(group) if group[1:] else first, group[0][0].node.target):
            for site, name in group:
                site.quantized.add(name)


def fuse_saved(graph: torch.fx.Graph) -> None:
    """Training may cast down the columns in the forward pass, for a GEMM of the backward pass."""
    for node in graph.output_node().all_input_nodes:
        data: Any = node.meta.get("val")
        if node.users and getattr(data, "dtype", None) in FP8_DTYPES and data.dim() == 2:
            step = 1 if equal(data.stride(1), 1) else -1  # it was transposed to be K-major
            root = node, (Axes.ROWS, Axes.K)[::step]
            chain = chains.read_chain(Matrix(*data.shape[::step]), [root], _to_cut)
            if chain.down_columns():
                _take(chain, "graph")


def _read(operands: Sequence[tuple[Site, str]]) -> Chain:
    sides = [site.side(name) for site, name in operands]
    return chains.read_chain(sides[0][0], [root for side in sides for root in side[1:]], _to_cut)


def _to_cut(chain: Chain) -> list[Node]:
    """Results that the kernel cannot give: not per row, or read before its inputs are all there."""
    # Such a chain must be taken, and what leads up to it might not fit.
    computed = {node for node, (_, expr) in chain.interior.items() if not chains.is_free(expr)}
    if cuts := [node for node in chain.down_columns() if node in computed]:
        return cuts
    for node in chain.used_outside():
        too_early = any(x.value[0] >= chain.first_reader([node]) for x in chain.leaves)
        labels, expr = chain.interior[node]
        from_matrix = any(Axes.K in leaf.axes for leaf in find([expr], "leaf"))
        unstorable = not expr.dtype.is_floating_point or expr.dtype.itemsize > 4
        partial = expr.axes in (Axes.K, Axes.BLOCKS) and not equal(chain.matrix.rows, 1)
        spread = expr.axes & Axes.K != union(labels) & Axes.K
        if too_early or not from_matrix or unstorable or partial or spread:
            cuts.append(node)
    return cuts + [node for node in chain.used_outside() if chain.is_differentiated_maximum(node)]


def _fits(chain: Chain) -> bool:
    outputs = [expr for expr, _ in set(map(chain.buffer_for, chain.used_outside()))]
    blocks = sum(Axes.K in expr.axes for expr in (*chain.leaves, *outputs))
    return (
        chain.is_cast(by_columns=bool(chain.down_columns()))
        and chain.has("row_amax", "block_amax")
        and len(find(chain.roots, "amax")) <= 1
        and max(blocks, len(find(chain.roots, *REDUCTIONS))) <= _MAX_BLOCKS
    )


def _take(chain: Chain, op: object) -> bool:
    """Replaces the chain if that pays and a kernel serves it. `op` names it in the record."""
    pays = chain.down_columns() or not (chain.launches_for_leaves() or chain.shares_a_pass())
    if not (pays and _fits(chain) and (target := backends.target_for(chain.device))):
        return False
    recipe = "tensorwise" if chain.has("amax") else "1x128" if chain.matrix.blocked else "rowwise"
    operand = Operand(chain.roots[0].dtype, 0 if chain.down_columns() else 1, Grid(Recipe(recipe)))
    sizes = str((chain.matrix.rows, chain.matrix.k))
    choice = routing.choose(routing.CompiledQuantizer(target, chain.device, operand, sizes))
    if choice.path.config:
        _replace(chain, choice)
        record.note(op, recipe, "fusion", "amax, scale and cast became our own kernel")
    return bool(choice.path.config)


def _replace(chain: Chain, choice: Choice) -> None:
    nodes, leaves = sorted(chain.used_outside()), chain.leaves
    keys = list(map(chain.buffer_for, nodes))
    distinct = list(dict.fromkeys(keys))

    def fused_quantize(*tensors: Any) -> list[Any]:
        sizes = buffers.as_sympy(chain.matrix.rows), buffers.as_sympy(chain.matrix.k)
        loaded = rewriting.load_leaves(leaves, tensors, chain.matrix.k)
        results = render_rows(choice, *sizes, [expr for expr, _ in distinct], loaded)
        return [
            rewriting.as_node_shape(results[distinct.index(key)], node, chain.interior[node][0])
            for node, key in zip(nodes, keys, strict=True)
        ]

    inputs, values = [leaf.value[0] for leaf in leaves], [node.meta["val"] for node in nodes]
    before = chain.first_reader(nodes)
    fused = rewriting.insert_lowering(before, fused_quantize, inputs, values)
    fused.meta.update(original_aten=torch.ops.fp8_ascend.quantize.default)
    for index, node in enumerate(nodes):
        rewriting.replace(node, rewriting.insert_op(fused.next, operator.getitem, fused, index))
