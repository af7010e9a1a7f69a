"""Removes the float64 step that torchao puts in a scale, which an NPU cannot run, bit for bit.

Take fp32 numbers m and c. Their quotient is never within 2**-49 of a tie between normal fp32
values, so a few float64 roundings of it narrow to what one fp32 division gives.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from torch_fp8_ascend.lowerings.expressions import rounded
from torch_fp8_ascend.lowerings.fusion.reader import packet
from torch_fp8_ascend.lowerings.fusion.rewriting import CONVERT, insert_op
from torch_fp8_ascend.scaling.formats import WIDE_DTYPES

aten = torch.ops.aten


@dataclass(frozen=True)
class _Ratio:
    """With m = max(source, floor): m / constant, or if `inverted`, constant / m."""

    source: Node
    floor: float | None = None
    constant: float = 1.0
    inverted: bool = False


def _read(node: Any) -> _Ratio | None:
    if getattr(node, "op", None) != "call_function" or node.kwargs or not node.args:
        return None
    if getattr(node.meta.get("val"), "dtype", None) != torch.float64:
        return None
    op, (source, *rest) = packet(node), node.args
    if node.target is CONVERT:
        return _Ratio(source) if source.meta["val"].dtype in WIDE_DTYPES else None
    ratio = _read(source)
    if ratio is None:
        return None
    if op is aten.reciprocal:
        return replace(ratio, inverted=not ratio.inverted)
    if len(rest) != 1 or not isinstance(rest[0], (int, float)) or not 0 < rest[0] < 2.0**127:
        return None
    (number,) = rest
    if op is aten.mul and number == 1:  # how `1 / x` ends
        return ratio
    if op is aten.clamp_min and ratio == _Ratio(ratio.source):
        return replace(ratio, floor=number)
    scales = op is (aten.mul if ratio.inverted else aten.div)
    if scales and ratio.constant == 1 and rounded(number, torch.float32) == number:
        return replace(ratio, constant=number)
    return None


def in_fp32(node: Node) -> Node | None:
    value, op = node.meta["val"], functools.partial(insert_op, node)
    narrows_on_npu = value.device.type == "npu" and value.dtype == torch.float32
    if not narrows_on_npu or not (ratio := _read(node.args[0])):
        return None
    full = functools.partial(op, aten.full.default, [], dtype=torch.float32, device=value.device)
    m, constant = op(CONVERT, ratio.source, torch.float32), full(ratio.constant)
    if ratio.inverted:
        result = op(aten.div.Tensor, constant, m)
    else:
        # Inductor would multiply by the reciprocal of a divisor that it knows to be constant.
        result = op(aten.div.Tensor, m, op(aten.where.self, op(aten.eq.Tensor, m, m), constant, m))
    if ratio.floor is None:
        return result
    # The floor need not be an fp32 number, so its result is worked out here.
    at_floor = 1 / ratio.floor * ratio.constant if ratio.inverted else ratio.floor / ratio.constant
    nearest = rounded(ratio.floor, torch.float32)
    below = op(aten.le.Scalar if nearest < ratio.floor else aten.lt.Scalar, m, nearest)
    return op(aten.where.self, below, full(at_floor), result)
