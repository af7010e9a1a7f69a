"""Rewrites max(|min(x)|, |max(x)|), as vLLM spells it, to the amax(|x|) that it equals."""

from typing import Any

import torch
from torch.fx import Node

from torch_fp8_ascend.lowerings.fusion.reader import packet
from torch_fp8_ascend.lowerings.fusion.rewriting import insert_op

aten = torch.ops.aten
_REDUCTIONS = (aten.amin.default, aten.min.default, aten.amax.default, aten.max.default)


def joined(node: Node) -> Node | None:
    found = dict(filter(None, map(_read_extreme, node.args)))
    if len(found) != 2 or found["min"] != found["max"]:
        return None
    x, dims, keepdim = found["max"]
    return insert_op(node, aten.amax.default, insert_op(node, aten.abs.default, x), dims, keepdim)


def _read_extreme(node: Any) -> tuple[str, tuple[Node, list[int], bool]] | None:
    if packet(node) is not aten.abs or not node.meta["val"].is_floating_point():
        return None
    reduction = node.args[0]
    if reduction.target not in _REDUCTIONS or reduction.kwargs:
        return None
    given = dict(zip(("x", "dims", "keepdim"), reduction.args, strict=False))
    operands = given["x"], list(given.get("dims") or ()), given.get("keepdim", False)
    return packet(reduction).__name__.removeprefix("a"), operands
