"""Rewrites max(|min(x)|, |max(x)|), as vLLM spells it, to the amax(|x|) that it equals."""

from typing import Any

import torch
from torch.fx import Node

from torch_fp8_ascend.lowerings.fusion.reader import packet
from torch_fp8_ascend.lowerings.fusion.rewriting import insert_op

aten = torch.ops.aten
_REDUCTIONS = {
    aten.amin.default: "min",
    aten.min.default: "min",
    aten.amax.default: "max",
    aten.max.default: "max",
}


def join(graph: torch.fx.Graph) -> int:
    """Gives the number of pairs joined."""
    joined = 0
    for node in graph.find_nodes(op="call_function", target=aten.maximum.default):
        found = dict(filter(None, map(_read_extreme, node.args)))
        if len(found) == 2 and found["min"] == found["max"]:
            x, dims, keepdim = found["max"]
            magnitude = insert_op(node, aten.abs.default, x)
            node.replace_all_uses_with(insert_op(node, aten.amax.default, magnitude, dims, keepdim))
            joined += 1
    return joined


def _read_extreme(node: Any) -> tuple[str, tuple[Node, list[int], bool]] | None:
    if packet(node) is not aten.abs or not node.meta["val"].is_floating_point():
        return None
    reduction = node.args[0]
    if reduction.target not in _REDUCTIONS or reduction.kwargs:
        return None
    given = dict(zip(("x", "dims", "keepdim"), reduction.args, strict=False))
    operands = given["x"], list(given.get("dims") or ()), given.get("keepdim", False)
    return _REDUCTIONS[reduction.target], operands
