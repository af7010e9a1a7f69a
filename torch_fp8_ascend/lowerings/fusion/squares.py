"""Joins a cast in 128x128 blocks to the pointwise work before it."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_fp8_ascend import backends
from torch_fp8_ascend.lowerings import routing
from torch_fp8_ascend.lowerings.expressions import REDUCTIONS, Axes
from torch_fp8_ascend.lowerings.fusion import chains, quantizers, rewriting
from torch_fp8_ascend.lowerings.fusion.axes import Matrix
from torch_fp8_ascend.lowerings.fusion.chains import Chain
from torch_fp8_ascend.lowerings.fusion.reader import QUANTIZE
from torch_fp8_ascend.lowerings.square_template import render_squares
from torch_fp8_ascend.runtime import record
from torch_fp8_ascend.scaling.describe import Operand
from torch_fp8_ascend.scaling.layouts import Grid
from torch_fp8_ascend.scaling.recipes import Recipe

_MOST_LEAVES = 4  # each takes a block of UB


def fuse(graph: torch.fx.Graph, device: torch.device) -> None:
    for node in graph.find_nodes(op="call_function", target=QUANTIZE):
        x = node.all_input_nodes[0].meta["val"]
        is_matrix = x.dim() == 2 and all(statically_known_true(size > 1) for size in x.shape)
        if node.args[1] == "128x128" and is_matrix and x.device == device:
            _take(node, Matrix(*x.shape))


def _take(node: Any, matrix: Matrix) -> None:
    def to_cut(chain: Chain) -> list[Node]:
        reductions = [x for x, (_, expr) in chain.interior.items() if expr.op in REDUCTIONS]
        return [*reductions, *chain.used_outside(besides=lambda user: user is node)]

    x, _, dtype = node.args
    chain = chains.read_chain(matrix, [(x, (Axes.ROWS, Axes.K))], to_cut)
    (value,), leaves, target = chain.roots, chain.leaves, backends.require_target(chain.device)
    items = chains.data_and_scale(node)
    fits = value.axes == Axes.BOTH and len(leaves) <= _MOST_LEAVES and chain.is_loadable()
    saves = value.op != "leaf" and not chain.launches_for_leaves() and not chain.has(*REDUCTIONS)
    if not (fits and saves and items):
        return
    operand, sizes = Operand(dtype, 1, Grid(Recipe.BLOCK_128X128)), str((matrix.rows, matrix.k))
    choice = routing.choose(routing.CompiledQuantizer(target, chain.device, operand, sizes))
    if choice.path.config is None:
        return

    def fused_quantize(*tensors: Any) -> list[Any]:
        return render_squares(choice, quantizers.rows_of(chain, [value], tensors), dtype)

    inputs = [leaf.value[0] for leaf in leaves]
    fused = rewriting.replace_all(items, node, fused_quantize, inputs)
    fused.meta.update(original_aten=QUANTIZE)
    record.note("graph", "128x128", "fusion", "amax, scale and cast became our own kernel")
