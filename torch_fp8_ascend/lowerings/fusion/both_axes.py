"""Training quantises a matrix along its rows and down its columns. One launch then does both."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Node

from torch_fp8_ascend.lowerings import routing
from torch_fp8_ascend.lowerings.fusion import chains, quantizers, rewriting
from torch_fp8_ascend.lowerings.fusion.axes import Matrix
from torch_fp8_ascend.lowerings.fusion.quantizers import Cast
from torch_fp8_ascend.lowerings.fusion.reader import QUANTIZE
from torch_fp8_ascend.lowerings.row_template import render_both_axes
from torch_fp8_ascend.runtime import record
from torch_fp8_ascend.scaling.recipes import Recipe


def join(casts: Sequence[Cast]) -> None:
    by_source: dict[frozenset[Node], list[Cast]] = {}
    for cast in casts:
        if cast.choice.work.operand.recipe is Recipe.ROWWISE:
            sources = frozenset(chains.viewed_node(node) for node, _ in cast.chain.sources)
            by_source.setdefault(sources, []).append(cast)
    for alike in by_source.values():
        by_k_dim = {cast.choice.work.operand.k_dim: cast for cast in alike}
        if len(by_k_dim) == 2:
            _join(by_k_dim[1], by_k_dim[0])


def _join(along: Cast, down: Cast) -> None:
    first, inputs = min(along.node, down.node), [*along.node.args, *down.node.args]
    is_transpose = along.chain.matrix == Matrix(down.chain.matrix.k, down.chain.matrix.rows)
    if not is_transpose or any(node >= first for node in inputs):  # type: ignore[operator]
        return
    if not (choice := routing.choose(replace(along.choice.work, both_axes=True))).path.config:
        return
    count, items = len(along.node.args), [[*cast.node.users] for cast in (along, down)]
    indices: Any = [[item.args[1] for item in each] for each in items]

    def fused_quantize(*tensors: Any) -> list[Any]:
        rows = quantizers.rows_of(along.chain, along.outputs, tensors[:count])
        columns = quantizers.rows_of(down.chain, down.outputs, tensors[count:])
        found, split = render_both_axes(choice, rows, columns), len(along.outputs)
        shaped = along.shaped(found[:split]), down.shaped(found[split:])
        return [each[i] for each, used in zip(shaped, indices, strict=True) for i in used]

    fused = rewriting.replace_all(items[0] + items[1], first, fused_quantize, inputs)
    fused.meta.update(original_aten=QUANTIZE)
    record.note("graph", "rowwise", "fusion", "the casts along both axes became one kernel")
