"""Replaces a chain of amax, scale and cast by one kernel, or two for a large tensorwise amax."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torch_fp8_ascend import backends
from torch_fp8_ascend.lowerings import buffers, routing
from torch_fp8_ascend.lowerings.expressions import REDUCTIONS, Axes, Expr, find
from torch_fp8_ascend.lowerings.fusion import chains, rewriting
from torch_fp8_ascend.lowerings.fusion.axes import Matrix, equal, union
from torch_fp8_ascend.lowerings.fusion.chains import Chain
from torch_fp8_ascend.lowerings.fusion.reader import QUANTIZE
from torch_fp8_ascend.lowerings.fusion.sites import Site
from torch_fp8_ascend.lowerings.recovery import Choice
from torch_fp8_ascend.lowerings.row_template import Rows, render_rows
from torch_fp8_ascend.runtime import record
from torch_fp8_ascend.scaling.describe import Operand
from torch_fp8_ascend.scaling.formats import FP8_DTYPES
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.recipes import Recipe

# Of matrices loaded and stored, and of reductions: each takes a block of the 950's UB.
_MAX_BLOCKS = 8
# GEMMs that quantise the same thing, such as Q, K and V, come close together.
_NEIGHBOURS = 8


class Cast(NamedTuple):
    """A chain that has become one node."""

    node: Node
    chain: Chain
    choice: Choice
    outputs: list[Expr]
    shaped: Callable[..., list[Any]]


def fuse(operands: Iterable[tuple[Site, str]]) -> list[Cast]:
    """Each operand is a GEMM and "a" or "b". Those that quantise the same thing share a kernel."""
    remaining, casts = deque(operands), []
    while remaining:
        group = [remaining.popleft()]
        if not _fits(first := _read(group)):
            continue
        for site, name in list(islice(remaining, _NEIGHBOURS)):
            other = _read([(site, name)]) if site.side(name)[0] == first.matrix else None
            if other and other.sources == first.sources:
                group.append((site, name))
                remaining.remove((site, name))
        if taken := _take(_read(group) if group[1:] else first, group[0][0].node.target):
            casts += taken
            for site, name in group:
                site.quantized.add(name)
    return casts


def fuse_saved(graph: torch.fx.Graph) -> list[Cast]:
    """Training may cast down the columns in the forward pass, for a GEMM of the backward pass."""
    casts = []
    for node in graph.output_node().all_input_nodes:
        data: Any = node.meta.get("val")
        if node.users and getattr(data, "dtype", None) in FP8_DTYPES and data.dim() == 2:
            step = 1 if equal(data.stride(1), 1) else -1  # it was transposed to be K-major
            root = node, (Axes.ROWS, Axes.K)[::step]
            chain = chains.read_chain(Matrix(*data.shape[::step]), [root], _to_cut)
            if chain.down_columns():
                casts += _take(chain, "graph")
    return casts


def _read(operands: Sequence[tuple[Site, str]]) -> Chain:
    sides = [site.side(name) for site, name in operands]
    return chains.read_chain(sides[0][0], [root for side in sides for root in side[1:]], _to_cut)


def _to_cut(chain: Chain) -> list[Node]:
    """Results that the kernel cannot give: not per row, or read before its inputs are all there."""
    # Such a chain must be taken, and what leads up to it might not fit.
    computed = {node for node, (_, expr) in chain.interior.items() if not chains.is_free(expr)}
    if cuts := [node for node in chain.down_columns() if node in computed]:
        return cuts
    for node in (shared := chain.used_outside()):
        too_early = any(x.value[0] >= chain.first_reader([node]) for x in chain.leaves)
        labels, expr = chain.interior[node]
        from_matrix = any(Axes.K in leaf.axes for leaf in find([expr], "leaf"))
        unstorable = not expr.dtype.is_floating_point or expr.dtype.itemsize > 4
        partial = expr.axes in (Axes.K, Axes.BLOCKS) and not equal(chain.matrix.rows, 1)
        spread = expr.axes & Axes.K != union(labels) & Axes.K
        if too_early or not from_matrix or unstorable or partial or spread:
            cuts.append(node)
    return cuts + [node for node in shared if chain.is_differentiated_maximum(node)]


def _fits(chain: Chain) -> bool:
    outputs = [expr for expr, _ in set(map(chain.buffer_for, chain.used_outside()))]
    blocks = sum(Axes.K in expr.axes for expr in (*chain.leaves, *outputs))
    return (
        chain.is_cast(by_columns=bool(chain.down_columns()))
        and chain.has("row_amax", "block_amax")
        and len(find(chain.roots, "amax")) <= 1
        and max(blocks, len(find(chain.roots, *REDUCTIONS))) <= _MAX_BLOCKS
    )


def _take(chain: Chain, op: object) -> list[Cast]:
    """Replaces the chain if that pays and a kernel serves it. `op` names it in the record."""
    # An NPU's columns are ours, so there Inductor has no second pass to share with the rows.
    is_shared = chain.shares_a_pass() and (chain.device.type != "npu" or chain.has("amax"))
    pays = chain.down_columns() or not (chain.launches_for_leaves() or is_shared)
    if not (pays and _fits(chain) and (target := backends.target_for(chain.device))):
        return []
    span = chain.matrix.span
    recipe = "tensorwise" if chain.has("amax") else f"1x{span}" if span else "rowwise"
    operand = Operand(chain.roots[0].dtype, 0 if chain.down_columns() else 1, Grid(Recipe(recipe)))
    sizes = str((chain.matrix.rows, chain.matrix.k))
    choice = routing.choose(routing.CompiledQuantizer(target, chain.device, operand, sizes))
    if choice.path.config is None:
        return []
    record.note(op, recipe, "fusion", "amax, scale and cast became our own kernel")
    return [_replace(chain, choice)]


def _replace(chain: Chain, choice: Choice) -> Cast:
    nodes = sorted(chain.used_outside())
    outputs, shaped = chain.outputs_for(nodes)

    def fused_quantize(*tensors: Any) -> list[Any]:
        return shaped(render_rows(choice, rows_of(chain, outputs, tensors)))

    inputs = [leaf.value[0] for leaf in chain.leaves]
    fused = rewriting.replace_all(nodes, chain.first_reader(nodes), fused_quantize, inputs)
    fused.meta.update(original_aten=QUANTIZE)
    return Cast(fused, chain, choice, outputs, shaped)


def rows_of(chain: Chain, outputs: Sequence[Expr], tensors: Sequence[Any]) -> Rows:
    """`tensors` are the chain's leaves, lowered."""
    matrix = chain.matrix
    sizes = buffers.as_sympy(matrix.rows), buffers.as_sympy(matrix.k), matrix.span
    return Rows(*sizes, outputs, rewriting.load_leaves(chain.leaves, tensors, matrix.k))
