"""Joins the work after a GEMM to it, where that has two accumulators or reduces along N."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node

from torch_fp8_ascend.lowerings import routing
from torch_fp8_ascend.lowerings.expressions import ROW_REDUCTIONS, Axes, Expr, find, walk
from torch_fp8_ascend.lowerings.fusion import chains, gemms, rewriting, tails
from torch_fp8_ascend.lowerings.fusion.axes import Matrix, equal
from torch_fp8_ascend.lowerings.fusion.chains import Chain
from torch_fp8_ascend.lowerings.fusion.reader import Reader
from torch_fp8_ascend.lowerings.fusion.sites import Layer, Site
from torch_fp8_ascend.lowerings.layer_template import Tail, render_layer
from torch_fp8_ascend.lowerings.scaled_mm import lay_out
from torch_fp8_ascend.runtime import record
from torch_fp8_ascend.scaling.recipes import Recipe

# The operations of a tail, and the matrices that it loads. Each takes UB beside the accumulators.
_MOST_OPS, _MOST_MATRICES = 48, 1


def join(graph: torch.fx.Graph, sites: Sequence[Site]) -> None:
    """Leaves each tail as one node, so that the next GEMM finds its input in memory."""
    for producers, matrix, roots in tails.candidates(graph, sites):
        if producers[1:] and not _share_their_input(*producers):
            producers = producers[1:]  # the first one's result is loaded
        if matrix.span or producers[1:] or not equal(matrix.k, producers[0].gemm.n):
            _take(producers, chains.read_chain(matrix, roots, lambda chain: []))


def fuse(site: Site, inline: Chain | None) -> None:
    """Replace the GEMM and its tail's node by one template."""
    layer: Any = site.layer
    choice, op, gemm = site.choose(inline is not None), site.node.target, site.gemm
    inputs, make_sources = gemms.sources_of(site, inline)

    def fused_layer(b2: Any, scale2: Any, bias2: Any, *tensors: Any) -> list[Any]:
        record.note_path(op, gemm.recipe, choice.path, "template")
        count, tail, second = len(layer.leaves), layer.tail, None
        leaves = rewriting.load_leaves(layer.leaves, tensors[:count], tail.width)
        sources = lay_out(make_sources(*tensors[count:]), gemm, choice)
        if b2 is not None:
            own = {"b": b2, "bias": bias2, "blocks_b" if gemm.span else "scale_b": scale2}
            alone = replace(sources, a=None, scale_a=None, blocks_a=None, **own)  # type: ignore[arg-type]
            second = lay_out(alone, gemm, choice)
        return layer.shaped(render_layer(choice, gemm, sources, second, tail, leaves))

    gemms.replace(site, layer.node, fused_layer, [*layer.node.args[1:], *inputs], inline)


def _share_their_input(gate: Site, up: Site) -> bool:
    """Two layers each quantise their input, to the same values."""
    requests = (
        replace(site.work().request, epilogue=False, saves_pass=False) for site in (gate, up)
    )
    sizes = (equal(getattr(gate.gemm, x), getattr(up.gemm, x)) for x in "mnk")
    if not (all(sizes) and len(set(requests)) == 1):
        return False
    if all(x.has_chain("a") for x in (gate, up)):
        (matrix, *first), (_, *second) = gate.side("a"), up.side("a")
        reader = Reader(matrix, gate.node.meta["val"].device, ())
        return all(reader.read(*x) is reader.read(*y) for x, y in zip(first, second, strict=True))
    return gate.call.a is up.call.a and gate.call.scaling_a.tensors == up.call.scaling_a.tensors


def _take(producers: list[Site], chain: Chain) -> None:
    site, matrix = producers[0], chain.matrix
    accumulators = _accumulators(producers, chain)
    gated = len(set(accumulators.values())) == 2
    if not (accumulators and (gated or matrix.span) and _fits(chain, accumulators)):
        return
    nodes = sorted(x for x in chain.used_outside() if chain.interior[x][1] in chain.roots)
    if not (nodes and all(_feeds_only(x.node, chain, set(nodes)) for x in producers)):
        return
    leaves = [leaf for leaf in chain.leaves if leaf not in accumulators]
    up = producers[1].call if producers[1:] else None
    second = (up.b, up.scaling_b.tensors[0], up.bias) if up else (None,) * 3
    inputs = [site.node, *second, *(leaf.value[0] for leaf in leaves)]
    reader = chain.first_reader(nodes)
    if any(x >= reader for x in inputs if x):
        return
    work = routing.layer_work(site.work(), matrix.k, gated, matrix.span, chain.roots[0].dtype)
    if not (choice := routing.choose(work)).path.config:
        return
    outputs, shaped = chain.outputs_for(nodes)
    node = rewriting.replace_all(nodes, reader, fuse, inputs)
    tail = Tail(outputs, accumulators, matrix.k, matrix.span)
    site.layer = Layer(tail, choice, leaves, node, shaped)
    done = ["gate and up became one GEMM"] * gated
    done += [f"a cast in blocks of {matrix.span} joined the GEMM before"] * bool(matrix.span)
    record.note(site.node.target, site.gemm.recipe, "fusion", ", and ".join(done))


def _accumulators(producers: list[Site], chain: Chain) -> dict[Expr, int]:
    """Which of the kernel's accumulators each view of a result is. Empty if one is neither."""
    nodes, found = [site.node for site in producers], {}
    for leaf in chain.leaves:
        if (result := chains.viewed_node(leaf.value[0])) in nodes:
            half = _half(leaf, producers[nodes.index(result)], chain.matrix)
            if half is None:
                return {}
            found[leaf] = nodes.index(result) + half
    is_halved = not equal(chain.matrix.k, producers[0].gemm.n)
    wanted = {0, 1} if is_halved or producers[1:] else {0}
    return found if set(found.values()) == wanted and not (is_halved and producers[1:]) else {}


def _half(leaf: Expr, site: Site, matrix: Matrix) -> int | None:
    """0 for the whole of a result or for its left half, and 1 for its right half."""
    (node, labels), gemm = leaf.value, site.gemm
    value, rows = node.meta["val"], [dim for dim, x in enumerate(labels) if x == Axes.ROWS]
    same_rows = equal(value.stride(rows[-1]), gemm.n) if rows else equal(gemm.m, 1)
    is_like = equal(matrix.rows, gemm.m) and Axes.K in leaf.axes and value.dtype == gemm.out_dtype
    if not (same_rows and is_like):
        return None
    if equal(matrix.k, gemm.n):
        return 0 if equal(value.storage_offset(), 0) else None
    starts_a_block = gemm.b.recipe is not Recipe.BLOCK_128X128 or equal(matrix.k % 128, 0)
    if not (equal(2 * matrix.k, gemm.n) and starts_a_block and gemm.b.grid.layout != "swizzled"):
        return None
    return next((x for x in (0, 1) if equal(value.storage_offset(), x * matrix.k)), None)


def _fits(chain: Chain, accumulators: dict[Expr, int]) -> bool:
    """A tile sees a whole block of scales, but never a whole row."""
    loaded = [leaf for leaf in chain.leaves if leaf not in accumulators]
    data, *scale = chain.roots
    return (
        (
            chain.is_cast() and scale[0].axes & Axes.K == Axes.BLOCKS
            if scale
            else chain.is_loadable()
        )
        and data.dtype.is_floating_point
        and data.dtype.itemsize <= 4
        and all(find([root], "block_amax") for root in chain.roots) == bool(scale)
        and not chain.has(*ROW_REDUCTIONS)
        and not chain.launches_for_leaves()
        and sum(leaf.axes == data.axes for leaf in loaded) <= _MOST_MATRICES
        and len(list(walk(chain.roots))) <= _MOST_OPS
    )


def _feeds_only(node: Node, chain: Chain, outputs: set[Node]) -> bool:
    """Whether nothing but the tail reads this result, which then never reaches memory."""
    seen, pending = {node}, [node]
    while pending:
        for user in pending.pop().users.keys() - seen:
            gives_many = isinstance(user.meta.get("val"), (tuple, list)) and user.op != "output"
            if not (user in chain.interior or chains.is_alias(user) or gives_many):
                return False
            if gives_many and not user.users:
                return False
            seen.add(user)
            pending += [user] * (user not in outputs)
    return True
